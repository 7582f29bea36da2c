// Package metrics shows an agent's counters to Prometheus.
//
//	prometheus.MustRegister(metrics.NewCollector(a))
package metrics

import (
	"strconv"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ferryxfer/ferry/agent"
)

type collector struct {
	agent                                        *agent.Agent
	requests, bytes, fallbacks, errors, duration *prometheus.Desc
}

// NewCollector reads a.Stats at each scrape. Between scrapes it costs nothing.
func NewCollector(a *agent.Agent) prometheus.Collector {
	describe := func(name, help string, more ...string) *prometheus.Desc {
		return prometheus.NewDesc("ferry_"+name, help, append([]string{"peer", "backend"}, more...), prometheus.Labels{"agent": label(a.Name())})
	}
	return &collector{
		agent:     a,
		requests:  describe("requests_total", "Requests that succeeded."),
		bytes:     describe("bytes_total", "Bytes of the requests that succeeded."),
		fallbacks: describe("fallbacks_total", "Requests that succeeded on a slower route than should have worked."),
		errors:    describe("errors_total", "Requests that failed.", "kind"),
		duration:  describe("request_duration_seconds", "Time from the post to the success of a request."),
	}
}

// label makes a valid value of any name.
func label(name string) string {
	if utf8.ValidString(name) {
		return name
	}
	return strconv.Quote(name)
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{c.requests, c.bytes, c.fallbacks, c.errors, c.duration} {
		out <- d
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for _, t := range c.agent.Stats() {
		peer := label(t.Peer)
		for kind, n := range t.Errors {
			out <- prometheus.MustNewConstMetric(c.errors, prometheus.CounterValue, float64(n), peer, t.Backend, kind)
		}
		if t.Requests == 0 {
			continue
		}
		for desc, n := range map[*prometheus.Desc]uint64{c.requests: t.Requests, c.bytes: t.Bytes, c.fallbacks: t.Fallbacks} {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(n), peer, t.Backend)
		}
		buckets, below := map[float64]uint64{}, uint64(0)
		for i, n := range t.Latency[:len(t.Latency)-1] {
			below += n
			buckets[agent.LatencyBound(i).Seconds()] = below
		}
		out <- prometheus.MustNewConstHistogram(c.duration, t.Requests, t.Time.Seconds(), buckets, peer, t.Backend)
	}
}
