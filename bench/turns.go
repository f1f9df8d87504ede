// Compares CPU costs that differ by less than the machine's speed drifts.

package main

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
