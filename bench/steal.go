// Steal time: how long the host of a virtual machine kept a core from running. It lengthens the tail of latency.

package main

import (
	"fmt"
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
