// Latency at 1,000 requests a second, where a proxy is mostly idle.

package main

import (
	"slices"
	"time"
)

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

func sampleLatency(r *rig, name string) error {
	p, err := r.startProxy(name)
	if err != nil {
		return err
	}
	// Without a pool of connections to the origin, nginx would begin with a handshake for each request, and fall behind.
	if err := smallGets(cluster).run(p, 500); err != nil {
		return err
	}
	var timings []timing
	stolen, err := r.stealDuring(func() (err error) {
		timings, err = pacedGets(p, cluster, r.scaled(2_500))
		return err
	})
	if err != nil {
		return err
	}
	if err := r.judgeSteal(name, stolen); err != nil {
		return err
	}
	for _, percent := range []int{50, 99} {
		r.report.latency("Latency at 1,000 requests a second", percent, name, percentile(latencies(timings), percent))
	}
	return nil
}
