// Kvcache moves a prompt's paged KV cache, of Llama-3-8B's geometry, from a
// prefill process to a decode process, which checks every byte. The caches are
// on the GPU if there is one.
//
// By default it starts both processes here. For two machines, run it with
// -serve on one, and with -connect and the printed ticket on the other.
package main

import (
	"bufio"
	"context"
	"encoding/base64"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/xfer"
)

var (
	tokens    = flag.Int("tokens", 8192, "the length of the prompt")
	prefillTP = flag.Int("prefill-tp", 1, "prefill's tensor-parallel size: 1, 2, 4 or 8")
	decodeTP  = flag.Int("decode-tp", 1, "decode's tensor-parallel size: 1, 2, 4 or 8")
	push      = flag.Bool("push", false, "prefill writes each layer as it is computed, rather than decode reading them all")
	serve     = flag.Bool("serve", false, "be the prefill process for another machine, and print the ticket for it")
	connect   = flag.String("connect", "", "be the decode process for the prefill that printed this `ticket`")
)

// job is decode's first notification, and prefill's answer in pull mode.
type job struct {
	Tokens, PrefillTP int
	Push              bool
	Layout            layout // the sender's
	Metadata          []byte
}

func main() {
	flag.Parse()
	log.SetFlags(0)
	for _, tp := range []int{*prefillTP, *decodeTP} {
		if tp < 1 || heads%tp != 0 || *tokens < 1 || *tokens > 1<<17 {
			log.Fatal("a tensor-parallel size must be 1, 2, 4 or 8, and a prompt 1 to 131072 tokens")
		}
	}
	ctx := context.Background()
	switch {
	case *serve:
		prefill(ctx)
	case *connect != "":
		decode(ctx, *connect)
	default:
		check(os.Setenv("FERRY_LISTEN", "127.0.0.1:0")) // both processes are here
		child := exec.CommandContext(ctx, must(os.Executable()), "-serve")
		child.Stderr, child.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		out := must(child.StdoutPipe())
		check(child.Start())
		decode(ctx, must(bufio.NewReader(out).ReadString('\n')))
		check(child.Wait())
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func send(a *agent.Agent, peer string, j job) {
	j.Metadata = must(a.GetLocalMD())
	check(a.GenNotif(peer, must(json.Marshal(j))))
}

func receive(ctx context.Context, a *agent.Agent) (j job, peer string) {
	check(json.Unmarshal(must(a.WaitNotif(ctx)).Msg, &j))
	return j, must(a.LoadRemoteMD(j.Metadata))
}

func prefill(ctx context.Context) {
	a := must(agent.New("prefill", agent.Config{}))
	fmt.Println(base64.RawURLEncoding.EncodeToString(must(a.GetLocalMD())))
	j, peer := receive(ctx, a)
	c := newCache(a, newLayout(j.PrefillTP, j.Tokens))

	if j.Push {
		request := c.prepare(xfer.Write, peer, j.Layout)
		var requests []*agent.Request
		for layer := range layers {
			c.compute(ctx, layer)
			req := request(layer, layer+1, strconv.Itoa(layer))
			must(a.QueryXferBackend(ctx, req)) // a server has mapped its peer long before
			check(a.PostXferReq(req))          // it moves while the next layer is computed
			requests = append(requests, req)
		}
		for _, req := range requests {
			check(req.Wait(ctx))
		}
		log.Println("prefill pushed", summary(a, requests...))
	} else {
		for layer := range layers {
			c.compute(ctx, layer)
		}
		send(a, peer, job{Layout: c.layout})
	}
	log.Printf("prefill heard %q, and can reuse the pages", must(a.WaitNotif(ctx)).Msg)
	check(a.Close())
}

func decode(ctx context.Context, ticket string) {
	a := must(agent.New("decode", agent.Config{}))
	peer := must(a.LoadRemoteMD(must(base64.RawURLEncoding.DecodeString(strings.TrimSpace(ticket)))))
	c := newCache(a, newLayout(*decodeTP, *tokens))
	send(a, peer, job{Tokens: *tokens, PrefillTP: *prefillTP, Push: *push, Layout: c.layout})

	if *push {
		for range layers { // a layer's notification follows its data
			c.verify(ctx, must(strconv.Atoi(string(must(a.WaitNotif(ctx)).Msg))))
		}
		check(a.GenNotif(peer, []byte("received")))
	} else {
		ready, _ := receive(ctx, a)
		req := c.prepare(xfer.Read, peer, ready.Layout)(0, layers, "read")
		must(a.QueryXferBackend(ctx, req)) // a server has mapped its peer long before
		check(a.PostXferReq(req))
		check(req.Wait(ctx))
		log.Println("decode pulled", summary(a, req))
		for layer := range layers {
			c.verify(ctx, layer)
		}
	}
	log.Printf("decode checked %d tokens in %v", *tokens, c.ranks.Kind)
	check(a.Close())
}
