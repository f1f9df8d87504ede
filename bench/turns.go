// Compares CPU costs that differ by less than the machine's speed drifts.

package main

import (
	"context"
	"fmt"
	"slices"
)

const turnsPerRound = 4

// An entrant is a running proxy, and how to measure one turn of it.
type entrant struct {
	row  row
	name string
	cost func() (float64, error)
}

// enter has a proxy take part in the round's turns.
func (p *server) enter(row row, cost func() (float64, error)) {
	p.rig.entrants = append(p.rig.entrants, entrant{row, p.name, cost})
}

// startAndTakeTurns starts each subject with an origin of its own, and then loads one at a time. Each turn is a figure
// of the report, so the two figures of a ratio are at most a second or two apart.
func (w work) startAndTakeTurns(ctx context.Context, s *setup, subjects []string) error {
	if len(subjects) > 0 {
		return s.withRig(ctx, func(r *rig) error {
			if err := w.sample(r, subjects[0]); err != nil {
				return fmt.Errorf("%s, %s: %w", w.name, subjects[0], err)
			}
			return w.startAndTakeTurns(ctx, s, subjects[1:])
		})
	}
	entrants, round := s.entrants, s.report.beside.round
	s.entrants = nil
	for turn := range turnsPerRound {
		s.report.beside.round = round*turnsPerRound + turn
		for _, e := range entrants {
			figure, err := e.cost()
			if err != nil {
				return fmt.Errorf("%s, %s: %w", w.name, e.name, err)
			}
			s.report.compare(e.row, e.name, figure)
		}
		slices.Reverse(entrants)
	}
	return nil
}

type trial struct {
	server *server
	load   load
}

// inTurns returns each trial's median cost of a request, in microseconds. The trials take short turns, so that a
// change in the machine's speed affects them all alike. An extra first turn warms them up, and is not counted.
func inTurns(turns, requests int, trials ...trial) (medians []float64, err error) {
	costs := make([][]float64, len(trials))
	for range 1 + turns {
		for i, t := range trials {
			micros, err := t.load.cost(t.server, requests)
			if err != nil {
				return nil, err
			}
			costs[i] = append(costs[i], micros)
		}
	}
	for _, each := range costs {
		medians = append(medians, median(each[1:]))
	}
	return medians, nil
}
