package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/ferryxfer/ferry/internal/diagnose"
)

func newInfo() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "info",
		Short: "Show this host's GPUs, links and RDMA devices, and which backends can run",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if asJSON {
				return json.NewEncoder(cmd.OutOrStdout()).Encode(diagnose.Survey())
			}
			return describeHost(cmd.OutOrStdout(), diagnose.Survey())
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func rate(gbps float64) string {
	if gbps == 0 {
		return "-"
	}
	return fmt.Sprintf("%.0f GB/s", gbps)
}

var yesNo = map[bool]string{true: "yes", false: "no"}

func describeHost(out io.Writer, h *diagnose.Host) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if len(h.GPUs) == 0 {
		fmt.Fprintln(w, "GPUs: none")
	} else {
		fmt.Fprintln(w, "GPU\tname\tUUID\tNVLink\tPCIe\tmulticast")
	}
	for i, gpu := range h.GPUs {
		fmt.Fprintf(w, "%d\t%s\t%s\t%s\t%s\t%s\n", i, gpu.Name, gpu.UUID, rate(gpu.NVLink), rate(gpu.PCIe), yesNo[gpu.Multicast])
	}
	if len(h.GPUs) > 1 {
		fmt.Fprint(w, "\nto GPU")
		for i := range h.GPUs {
			fmt.Fprint(w, "\t", i)
		}
		for i, gpu := range h.GPUs {
			fmt.Fprint(w, "\nfrom ", i)
			for _, link := range gpu.Links {
				kind, _, _ := strings.Cut(strings.Replace(link.Via, "a link of unknown type", "unknown,", 1), ",")
				if link.NoPeerAccess != "" {
					kind = "staged"
				}
				fmt.Fprint(w, "\t", kind)
			}
		}
		fmt.Fprintln(w)
	}
	var nics []string
	for _, nic := range h.NICs {
		nics = append(nics, fmt.Sprintf("%s (%s)", nic.Name, rate(nic.GBps)))
	}
	fmt.Fprintf(w, "\nRDMA devices: %s\nUCX: %s\n\nbackend\tusable\n", cmp.Or(strings.Join(nics, ", "), "none"), cmp.Or(h.UCX, "none"))
	for _, b := range h.Backends {
		fmt.Fprintf(w, "%s\t%s\n", b.Name, yesNo[b.Usable])
		for _, p := range b.Problems {
			fmt.Fprintf(w, "\t  %s\n\t  to do: %s\n", p.Why, p.Fix)
		}
	}
	return w.Flush()
}
