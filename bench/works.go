// The list of works, and the rounds in which each is run.

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"
)

// A work takes one sample of one subject, and adds its figures to the report.
type work struct {
	name string
	// subjects picks, given the chosen proxies, what the work is run on.
	subjects func(proxies []string) []string
	sample   func(r *rig, subject string) error
	// If inTurns is set, sample only starts its subject and calls enter. All subjects then run at once, and take turns.
	inTurns bool
	// whole, if set, takes all the samples of all rounds, in place of sample.
	whole          func(r *rig, subjects []string) error
	needsAPIServer bool
	// optional works run only if --only names them.
	optional bool
	// prepare, if set, runs once before the first round.
	prepare func(ctx context.Context, s *setup) error
}

var works = []work{
	{name: "h2", subjects: everyProxy, sample: sampleH2, inTurns: true},
	{name: "h1", subjects: everyProxy, sample: sampleH1, inTurns: true},
	{name: "write", subjects: everyProxy, sample: sampleWrite, inTurns: true},
	{name: "list", subjects: everyProxy, sample: sampleList, inTurns: true},
	{name: "event", subjects: everyProxy, sample: sampleEvent, inTurns: true},
	{name: "watch", subjects: everyProxy, sample: sampleWatch},
	{name: "front", subjects: everyProxy, sample: sampleFront, inTurns: true},
	{name: "floor", subjects: everyProxy, sample: sampleFloor, inTurns: true},
	{name: "anonymous", subjects: everyProxy, sample: sampleAnonymous, inTurns: true},
	{name: "anonymous-watch", subjects: everyProxy, sample: sampleAnonymousWatch},
	{name: "latency", subjects: everyProxyAndNone, sample: sampleLatencyAt(1_000)},
	{name: "loaded", subjects: everyProxyAndNone, sample: sampleLatencyAt(3_000)},
	{name: "mixed", subjects: everyProxyAndNone, whole: runMixed, needsAPIServer: true},
	{name: "scale", subjects: gateAlone, sample: sampleScale},
	{name: "start", subjects: gateAlone, sample: sampleStart},
	{name: "clusters", subjects: gateAlone, sample: sampleClusters},
	{name: "local", subjects: gateAlone, sample: sampleLocal},
	{name: "slow", subjects: gateAlone, sample: sampleSlow},
	{name: "fence", subjects: gateAlone, sample: sampleFence},
	{name: "commands", subjects: gateAlone, sample: sampleCommands},
	{name: "stores", subjects: gateAlone, sample: sampleStores, needsAPIServer: true},
	{name: "calls", subjects: everyProxy, sample: sampleCalls, prepare: findPerf, optional: true},
}

func (w work) run(ctx context.Context, s *setup) error {
	if w.prepare != nil {
		log.Printf("%s, preparing", w.name)
		if err := w.prepare(ctx, s); err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
	}
	subjects := w.subjects(s.proxies)
	if w.whole != nil {
		if err := s.withRig(ctx, func(r *rig) error { return w.whole(r, subjects) }); err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		return nil
	}
	for round := range s.rounds {
		log.Printf("%s, round %d of %d", w.name, round+1, s.rounds)
		began := time.Now()
		s.report.beside.round, s.report.alone.round = round, round
		// Each round begins with another subject, so that the order favours none of them.
		first := round % len(subjects)
		if err := w.round(ctx, s, slices.Concat(subjects[first:], subjects[:first])); err != nil {
			return err
		}
		log.Printf("  the round took %.1f s", time.Since(began).Seconds())
	}
	return nil
}

func (w work) round(ctx context.Context, s *setup, subjects []string) error {
	if w.inTurns {
		return w.startAndTakeTurns(ctx, s, subjects)
	}
	for _, subject := range subjects {
		if err := w.take(ctx, s, subject); err != nil {
			return fmt.Errorf("%s, %s: %w", w.name, subject, err)
		}
	}
	return nil
}

// take takes one sample, and takes it again if steal time rules it. After the last retake, the round goes without.
func (w work) take(ctx context.Context, s *setup, subject string) error {
	for range 1 + retakes {
		if err := s.withRig(ctx, func(r *rig) error { return w.sample(r, subject) }); !errors.Is(err, errStolen) {
			return err
		}
	}
	s.steals.leftOut++
	return nil
}

func everyProxy(proxies []string) []string { return proxies }

func everyProxyAndNone(proxies []string) []string { return slices.Concat(proxies, []string{noProxy}) }

func gateAlone(proxies []string) []string { return slices.DeleteFunc(slices.Clone(proxies), isPeer) }
