// Latency at half of the saturating load, where a proxy is busy and requests begin to queue.

package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"math"
	"slices"
)

const (
	// mostStreams on each of the lean client's connections make 256 requests, as many as nginx keeps connections to the
	// origin. With more, a short stall would make nginx spend its time on handshakes.
	mostStreams = 32
	// saturationSamples is how many fresh processes of a proxy have their saturating rate measured.
	saturationSamples = 3
	loadedSeconds     = 3
	// mostOriginBusy is the share of their core, in percent, that the origin and the client may use. Above it, the
	// latencies would measure their queue and not the proxy.
	mostOriginBusy = 75
	mostRateCuts   = 6
)

// chooseLoadedRate sets one rate for every column and round: half of the gate's saturating rate, or of the baseline's
// if that is lower. So the choice of peers does not change the gate's load. In a run with no gate, the slowest peer
// sets the rate.
func chooseLoadedRate(ctx context.Context, s *setup) error {
	subjects := gateAlone(s.proxies)
	if len(subjects) == 0 {
		subjects = s.proxies
	}
	rates, realTime := map[string][]float64{}, true
	for range saturationSamples {
		for _, subject := range subjects {
			err := s.withRig(ctx, func(r *rig) error {
				best, err := saturate(r, subject)
				rates[subject], realTime = append(rates[subject], best.Rate), best.RealTime
				return err
			})
			if err != nil {
				return fmt.Errorf("saturating %s: %w", subject, err)
			}
		}
	}
	lowest, note := math.Inf(1), "Saturating load, in requests a second:"
	for _, subject := range subjects {
		rate := median(rates[subject])
		lowest, note = min(lowest, rate), fmt.Sprintf("%s %s %s;", note, titles[subject], number(rate))
	}
	half := max(1, int(lowest/2))
	if err := fitRateToOrigin(ctx, s, subjects[0], half); err != nil {
		return err
	}
	note += fmt.Sprintf(" the rows at half load use %s.", thousands(s.loadedRate))
	if s.loadedRate < half {
		note += fmt.Sprintf(" That is less than half, to keep the origin's core under %d%%.", mostOriginBusy)
	}
	if !realTime {
		note += " Their client was not allowed real-time priority, so it may have waited for the origin."
	}
	s.report.notes = append(s.report.notes, note)
	return nil
}

// fitRateToOrigin sets the rate, and lowers it until the origin can bear it. Evenly spaced requests cost the origin more
// than a closed loop's bursts, so half of the saturating rate can already fill its core.
func fitRateToOrigin(ctx context.Context, s *setup, subject string, rate int) error {
	s.loadedRate = rate
	for range mostRateCuts {
		var result leanResult
		err := s.withRig(ctx, func(r *rig) (err error) {
			result, _, err = evenGets(r, subject, r.loadedRate)
			return err
		})
		if err != nil || result.OriginBusy+result.ClientBusy <= mostOriginBusy {
			return err
		}
		s.loadedRate = max(1, s.loadedRate*4/5)
	}
	return nil
}

// saturate returns the faster of two closed loops. Which of them is faster depends on the proxy.
func saturate(r *rig, name string) (best leanResult, err error) {
	// With fewer requests than this floor, the time in which the streams fill and drain would distort the rate.
	requests := max(2_000, r.scaled(8_000))
	warmup, streamCounts := requests/8, []int{8, mostStreams}
	p, err := startForLeanGets(r, name, len(streamCounts)*(warmup+requests))
	if err != nil {
		return best, err
	}
	var results []leanResult
	for _, streams := range streamCounts {
		result, err := leanGets(p, leanJob{Streams: streams, Warmup: warmup, Requests: requests})
		if err != nil {
			return best, err
		}
		log.Printf("  %-18s %8s  requests a second on %d x %d streams; CPU of proxy %.0f%%, origin %.0f%%, client %.0f%%",
			name, number(result.Rate), leanConnections, streams, result.ProxyBusy, result.OriginBusy, result.ClientBusy)
		results = append(results, result)
	}
	return slices.MaxFunc(results, func(a, b leanResult) int { return cmp.Compare(a.Rate, b.Rate) }), nil
}

// startForLeanGets starts a proxy, and makes it open all the connections to the origin that a backlog would need. Then
// it readies the origin for that many requests.
func startForLeanGets(r *rig, name string, requests int) (*server, error) {
	p, err := r.startProxy(name)
	if err != nil {
		return nil, err
	}
	if _, err := leanGets(p, leanJob{Streams: mostStreams, Requests: 4 * leanConnections * mostStreams}); err != nil {
		return nil, err
	}
	return p, r.stopCollecting(requests)
}

// evenGets starts a proxy, and sends it requests at the chosen rate.
func evenGets(r *rig, name string, requests int) (result leanResult, stolen steal, err error) {
	// The warm-up lasts half a second at any --scale, because the client can stall for about 50 ms as it starts.
	warmup := r.loadedRate / 2
	p, err := startForLeanGets(r, name, warmup+requests)
	if err != nil {
		return result, stolen, err
	}
	stolen, err = r.stealDuring(func() (err error) {
		result, err = leanGets(p, leanJob{Streams: mostStreams, Rate: r.loadedRate, Warmup: warmup, Requests: requests})
		return err
	})
	return result, stolen, err
}

func sampleLoaded(r *rig, name string) error {
	result, stolen, err := evenGets(r, name, r.scaled(loadedSeconds*r.loadedRate))
	if err != nil {
		return err
	}
	if err := r.judgeSteal(name, stolen); err != nil {
		return err
	}
	latency := fmt.Sprintf("Latency at half load, %s requests a second", thousands(r.loadedRate))
	r.report.latency(latency, 50, name, result.P50)
	r.report.latency(latency, 99, name, result.P99)
	r.report.compare(row{"At half load, the client's delay in sending, p50 (µs)", noTarget}, name, result.LateP50)
	r.report.compare(row{"At half load, the client's delay in sending, p99 (µs)", noTarget}, name, result.LateP99)
	r.report.compare(row{"At half load, CPU of the origin and the client (% of their core)", noTarget}, name, result.OriginBusy+result.ClientBusy)
	if name != noProxy {
		r.report.compare(row{"At half load, CPU of the proxy (% of a core)", noTarget}, name, result.ProxyBusy)
	}
	return nil
}
