// Latency under a steady load that does not wait for answers.

package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

type timing struct {
	sent time.Time
	took time.Duration
}

// pacedGets sends a GET each millisecond, on one HTTP/2 connection. It follows a script, because h2load's --rps sends
// in bursts every 10 ms.
func pacedGets(s *server, cluster string, requests int) (timings []timing, err error) {
	dir, err := os.MkdirTemp(s.rig.dir, "paced")
	if err != nil {
		return nil, err
	}
	gets := load{path: objectPath(cluster), size: objectSize, connections: 1, streams: 250}
	var script []byte
	for millisecond := range requests {
		script = fmt.Appendf(script, "%d\t%s\n", millisecond, s.url(gets.path))
	}
	if err := os.WriteFile(dir+"/script", script, 0o600); err != nil {
		return nil, err
	}
	if err := gets.h2load(s, requests, "--timing-script-file", dir+"/script", "--log-file", dir+"/log"); err != nil {
		return nil, err
	}
	log, err := os.ReadFile(dir + "/log")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(log)) {
		var sent, status, took int64
		if _, err := fmt.Sscan(line, &sent, &status, &took); err != nil {
			return nil, fmt.Errorf("h2load logged %q: %w", line, err)
		}
		timings = append(timings, timing{time.UnixMicro(sent), time.Duration(took) * time.Microsecond})
	}
	return timings, nil
}

// percentile is in microseconds.
func percentile(timings []timing, percent int) float64 {
	var micros []float64
	for _, t := range timings {
		micros = append(micros, float64(t.took.Microseconds()))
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
	if err := smallGets(cluster).run(p, r.scaled(2_000)); err != nil {
		return err
	}
	const warmUp = 200
	timings, err := pacedGets(p, cluster, warmUp+r.scaled(2_500))
	if err != nil {
		return err
	}
	for _, percent := range []int{50, 99} {
		title := fmt.Sprintf("Latency at 1,000 requests a second, p%d (µs)", percent)
		r.report.compare(row{title, 1}, name, percentile(timings[warmUp:], percent))
	}
	return nil
}
