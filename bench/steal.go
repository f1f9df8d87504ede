// Steal time: how long the host of a virtual machine kept a core from running. It lengthens the tail of latency.

package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
)

// coreTicks is the time of some cores since boot, in the kernel's clock ticks.
type coreTicks struct{ stolen, total uint64 }

func readCoreTicks(cores ...int) (sum coreTicks, err error) {
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return sum, err
	}
	// A core's line has user, nice, system, idle, iowait, irq, softirq and steal. The guest times after them are left
	// out, because user and nice include them.
	const stealField = 7
	for _, core := range cores {
		_, rest, _ := strings.Cut(string(stat), fmt.Sprintf("\ncpu%d ", core))
		line, _, _ := strings.Cut(rest, "\n")
		fields := strings.Fields(line)
		if len(fields) <= stealField {
			return sum, fmt.Errorf("/proc/stat has no steal time for core %d", core)
		}
		for i, field := range fields[:stealField+1] {
			ticks, err := strconv.ParseUint(field, 10, 64)
			if err != nil {
				return sum, fmt.Errorf("reading /proc/stat: %w", err)
			}
			sum.total += ticks
			if i == stealField {
				sum.stolen += ticks
			}
		}
	}
	return sum, nil
}

func (t coreTicks) percentStolenSince(before coreTicks) float64 {
	return 100 * float64(t.stolen-before.stolen) / float64(max(1, t.total-before.total))
}

const (
	// mostStolen is the percentage of the cores' time above which a sample of latency is dropped. Such a share of the
	// requests can set p99.
	mostStolen = 0.5
	retakes    = 2
)

var errStolen = errors.New("steal time ruled the sample")

// A steal is what the host took during one sample.
type steal struct {
	ticks   uint64
	percent float64
}

// stealTally counts a run's samples of latency.
type stealTally struct {
	kept, dropped int
	leftOut       int // the figures for which every retake was dropped too
	highestKept   float64
}

func (s *setup) stealDuring(work func() error) (steal, error) {
	before, err := readCoreTicks(s.cores()...)
	if err != nil {
		return steal{}, err
	}
	if err := work(); err != nil {
		return steal{}, err
	}
	after, err := readCoreTicks(s.cores()...)
	return steal{after.stolen - before.stolen, after.percentStolenSince(before)}, err
}

// judgeSteal returns errStolen for a sample that is to be dropped.
func (s *setup) judgeSteal(subject string, stolen steal) error {
	// A tick is 10 ms, and each core's count can step once with next to nothing stolen. That matters only in a sample
	// of under 2 s, where one tick for each core is already over the limit.
	if stolen.percent > mostStolen && stolen.ticks > uint64(len(s.cores())) {
		log.Printf("  %-18s %8.2f  Steal time (%%): the sample is dropped", subject, stolen.percent)
		s.steals.dropped++
		return errStolen
	}
	log.Printf("  %-18s %8.2f  Steal time (%%)", subject, stolen.percent)
	s.steals.kept++
	s.steals.highestKept = max(s.steals.highestKept, stolen.percent)
	return nil
}

func (t stealTally) notes() []string {
	if t.kept+t.dropped == 0 {
		return nil
	}
	note := fmt.Sprintf("Samples of latency dropped for over %g%% of steal time: %d of %d. Left out after %d retakes: %d.",
		mostStolen, t.dropped, t.kept+t.dropped, retakes, t.leftOut)
	if t.kept > 0 {
		note += fmt.Sprintf(" The highest steal time of those kept was %.2f%%.", t.highestKept)
	}
	return []string{note}
}
