// Latency under a steady load that does not wait for answers.

package main

import (
	"fmt"
	"slices"
)

// percentile is in microseconds.
func percentile(timings []timing, percent int) float64 {
	var micros []float64
	for _, t := range timings {
		micros = append(micros, float64(t.Took.Microseconds()))
	}
	slices.Sort(micros)
	return micros[(len(micros)*percent+99)/100-1]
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
	timings, err := pacedGets(p, cluster, r.scaled(2_500))
	if err != nil {
		return err
	}
	for _, percent := range []int{50, 99} {
		title := fmt.Sprintf("Latency at 1,000 requests a second, p%d (µs)", percent)
		r.report.compare(row{title, 1}, name, percentile(timings, percent))
	}
	return nil
}
