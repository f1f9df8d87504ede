// The work "calls": what a GET asks of the kernel.

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

const callEvent = "raw_syscalls:sys_enter"

// findPerf has no fallback on strace, which slows a proxy so much that it handles more requests in each call.
func findPerf(ctx context.Context, s *setup) error {
	if s.hasPerf = command(ctx, "perf", "stat", "-e", callEvent, "true").Run() == nil; !s.hasPerf {
		s.report.notes = append(s.report.notes, "System calls were not counted, because `perf stat -e "+callEvent+" true` fails.")
	}
	return nil
}

func sampleCalls(r *rig, name string) error {
	p, err := r.startProxy(name)
	if err != nil {
		return err
	}
	if err := countCalls(p, "HTTP/2", smallGets(cluster)); err != nil {
		return err
	}
	return countCalls(p, "HTTP/1.1", smallH1Gets(cluster))
}

func countCalls(p *server, protocol string, gets load) error {
	requests, report := p.rig.scaled(10_000), &p.rig.report
	if err := gets.run(p, requests/8); err != nil {
		return err
	}
	before, err := p.kernelUse()
	if err != nil {
		return err
	}
	if err := gets.run(p, requests); err != nil {
		return err
	}
	after, err := p.kernelUse()
	if err != nil {
		return err
	}
	user, system := after.user-before.user, after.system-before.system
	title := "2 KB GET, " + protocol
	report.compare(row{title + ", the kernel's share of the CPU time (%)", noTarget}, p.name, 100*system/(user+system))
	report.compare(row{title + ", wake-ups in 100 requests", ratioOnly}, p.name, 100*(after.wakeUps-before.wakeUps)/float64(requests))
	if !p.rig.hasPerf {
		return nil
	}

	// Counting makes each call a little dearer, so it gets a load of its own.
	file := filepath.Join(p.config.Dir, "perf.csv")
	perf := command(p.rig.ctx, "perf", "stat", "-x", ",", "-o", file, "-e", callEvent, "-p", commaList(p.pids()), "--", "cat")
	// perf counts while cat runs, so an echo shows that it has begun.
	input, _ := perf.StdinPipe() // these fail only for a command that has started
	echo, _ := perf.StdoutPipe()
	if err := perf.Start(); err != nil {
		return err
	}
	_, unwritten := input.Write([]byte{0})
	_, unread := echo.Read([]byte{0})
	if err := errors.Join(unwritten, unread, gets.run(p, requests), input.Close(), perf.Wait()); err != nil {
		return err
	}
	out, _ := os.ReadFile(file)
	found := regexp.MustCompile(`(?m)^(\d+),,` + callEvent).FindSubmatch(out)
	if found == nil {
		return fmt.Errorf("perf gave no count: %s", out)
	}
	calls, err := strconv.ParseFloat(string(found[1]), 64)
	report.compare(row{title + ", system calls in a request", ratioOnly}, p.name, calls/float64(requests))
	return err
}

// kernelUse has voluntary context switches, and CPU time in clock ticks.
type kernelUse struct{ wakeUps, user, system float64 }

func (p *process) kernelUse() (sum kernelUse, err error) {
	for _, pid := range p.pids() {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		for _, thread := range threads {
			switches, _ := readStatus(thread, "voluntary_ctxt_switches") // 0 for a thread that has just ended
			sum.wakeUps += switches
		}
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if err != nil {
			return sum, err
		}
		const userField = 11 // counted from the end of the program's name, which may hold spaces
		fields := strings.Fields(string(stat[strings.LastIndex(string(stat), ")")+1:]))
		var user, system float64
		if _, err := fmt.Sscan(strings.Join(fields[userField:], " "), &user, &system); err != nil {
			return sum, err
		}
		sum.user, sum.system = sum.user+user, sum.system+system
	}
	return sum, nil
}
