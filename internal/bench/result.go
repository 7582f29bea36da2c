package bench

import (
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

// Result is one line of output: a case, or the round trip of a notification.
type Result struct {
	Label    string `json:"label"`
	Mode     string `json:"mode"`
	Progress string `json:"progress"` // always "both": an agent needs no polling
	Local    string `json:"local"`
	Remote   string `json:"remote"`
	Op       string `json:"op"`
	*Transfer
	RoundTrip *Summary `json:"round_trip,omitempty"`
	Cold      Cold     `json:"cold"`
}

// Transfer holds the times of one case, each from making the request to releasing it.
type Transfer struct {
	Size     uint64 `json:"size"`
	Count    int    `json:"count"`
	Layout   string `json:"layout"`
	Verified bool   `json:"verified"`
	// Create uses CreateXferReq and Prepped MakeXferReq. Repost posts one request again and again.
	Create      Summary   `json:"create"`
	Prepped     Summary   `json:"prepped"`
	Repost      Summary   `json:"repost"`
	PostCallUs  float64   `json:"post_call_us"`
	PrepDlistMs float64   `json:"prep_dlist_ms"`
	FirstXferMs float64   `json:"case_first_xfer_ms"`
	Path        xfer.Path `json:"path"`
	// Typical is what EstimateXferCost says.
	Typical time.Duration `json:"-"`
}

// Cold holds the times of the initiator's start-up.
type Cold struct {
	CudaInitMs      float64 `json:"cuda_init_ms,omitempty"`
	AgentMs         float64 `json:"agent_backend_ms"`
	RegisterMs      float64 `json:"register_ms"`
	RegisteredBytes uint64  `json:"registered_bytes"`
	MetadataBytes   int     `json:"md_bytes"`
	LoadMs          float64 `json:"load_remote_md_ms"`
	FirstXferMs     float64 `json:"first_xfer_ms"`
}

// Summary describes a set of samples.
type Summary struct {
	P50Us float64 `json:"p50_us"`
	P99Us float64 `json:"p99_us"`
	N     int     `json:"n"`
	GBps  float64 `json:"GBps,omitempty"`
	// CPUPerGB is processor seconds for each gigabyte, at both ends together.
	CPUPerGB float64 `json:"cpu_s_per_GB,omitempty"`
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only for a bad pointer
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func micros(d time.Duration) float64 { return float64(d) / 1e3 }

// timed runs f and stores its milliseconds.
func timed(ms *float64, f func() error) error {
	start := spin.Now()
	err := f()
	*ms = math.Round(micros(spin.Now()-start)) / 1e3
	return err
}

// sample warms up for a tenth of the budget, then samples until time or count runs out.
func sample(iters int, seconds float64, bytes uint64, once func() error) (Summary, error) {
	start, budget := spin.Now(), time.Duration(seconds*1e9)
	for i := 0; i <= iters/10 && spin.Now()-start < budget/10; i++ {
		if err := once(); err != nil {
			return Summary{}, err
		}
	}
	times := make([]time.Duration, 0, min(iters, 1<<20))
	for after := start; len(times) == 0 || len(times) < iters && after-start < budget; {
		before := spin.Now()
		if err := once(); err != nil {
			return Summary{}, err
		}
		after = spin.Now()
		times = append(times, after-before)
	}
	slices.Sort(times)
	median := times[len(times)/2]
	return Summary{micros(median), micros(times[len(times)*99/100]), len(times), math.Round(1e3*float64(bytes)/float64(median)) / 1e3, 0}, nil
}
