// Latency under evenly spaced GETs: at a rate where a proxy is mostly idle, and at one that half fills the load's core.

package main

import (
	"fmt"
	"slices"
	"time"
)

const latencySeconds = 2

// percentile returns the nearest-rank percentile, in microseconds.
func percentile(durations []time.Duration, percent int) float64 {
	sorted := slices.Sorted(slices.Values(durations))
	return float64(sorted[(len(sorted)*percent+99)/100-1]) / float64(time.Microsecond)
}

func latencies(timings []timing) (took []time.Duration) {
	for _, t := range timings {
		took = append(took, t.Took)
	}
	return took
}

func sampleLatencyAt(rate int) func(r *rig, name string) error {
	return func(r *rig, name string) error {
		p, err := r.startProxy(name)
		if err != nil {
			return err
		}
		// Without a pool of connections to the origin, nginx would begin with a handshake for each request, and fall behind.
		if err := smallGets(cluster).run(p, 500); err != nil {
			return err
		}
		requests := r.scaled(latencySeconds * rate)
		if err := r.stopCollecting(requests); err != nil {
			return err
		}
		var timings []timing
		stolen, err := r.stealDuring(func() (err error) {
			timings, err = pacedGets(p, cluster, requests, rate)
			return err
		})
		if err != nil {
			return err
		}
		if err := r.judgeSteal(name, stolen); err != nil {
			return err
		}
		title := fmt.Sprintf("Latency at %s requests a second", thousands(rate))
		for _, percent := range []int{50, 99} {
			r.report.latency(title, percent, name, percentile(latencies(timings), percent))
		}
		return nil
	}
}
