// Starts processes, and reads what they use from Linux.

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"
)

type process struct {
	name  string
	pid   int
	log   string
	ended chan struct{}
}

// command prepares a process that is killed when the context ends, or if the driver dies first.
func command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// start runs a program until the sample ends. It must not fork: only its own process is measured and ended.
func (r *rig) start(name string, args ...string) (*process, error) {
	log, err := os.CreateTemp(r.dir, name+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := command(r.ctx, args...)
	if isGate(name) {
		// A gate that scripts/release has instrumented writes its profile as it exits, so it gets 2 s before the kill.
		cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, 2*time.Second
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr = r.dir, log, log
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1")
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{name: name, pid: cmd.Process.Pid, log: log.Name(), ended: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // a signal is the usual end
		close(p.ended)
	}()
	r.processes = append(r.processes, p)
	return p, nil
}

func (p *process) lastWords() string {
	log, _ := os.ReadFile(p.log)
	if len(log) == 0 {
		return ""
	}
	lines := strings.Split(strings.TrimSpace(string(log)), "\n")
	return fmt.Sprintf("\n%s last logged:\n  %s", p.name, strings.Join(lines[max(0, len(lines)-5):], "\n  "))
}

// cpuTime reads a process's CPU clock: user and system time in nanoseconds, also of threads that have ended.
func cpuTime(pid int) (time.Duration, error) {
	clock := ^pid<<3 | 2 // as clock_getcpuclockid(3) makes it
	var spent syscall.Timespec
	if _, _, errno := syscall.Syscall(syscall.SYS_CLOCK_GETTIME, uintptr(clock), uintptr(unsafe.Pointer(&spent)), 0); errno != 0 {
		return 0, fmt.Errorf("reading the CPU time of process %d: %w", pid, errno)
	}
	return time.Duration(spent.Nano()), nil
}

// microsEach is the CPU time that the process spends during work, for each of its units.
func (p *process) microsEach(units int, work func() error) (float64, error) {
	before, err := cpuTime(p.pid)
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := cpuTime(p.pid)
	return float64(after-before) / float64(time.Microsecond) / float64(units), err
}

// percentBusy is the CPU time of each process during work, in percent of the time that work takes.
func percentBusy(pids []int, work func() error) ([]float64, error) {
	percents := make([]float64, len(pids))
	before := make([]time.Duration, len(pids))
	var err error
	for i, pid := range pids {
		if before[i], err = cpuTime(pid); err != nil {
			return nil, err
		}
	}
	from := time.Now()
	if err := work(); err != nil {
		return nil, err
	}
	elapsed := time.Since(from)
	for i, pid := range pids {
		after, err := cpuTime(pid)
		if err != nil {
			return nil, err
		}
		percents[i] = 100 * float64(after-before[i]) / float64(elapsed)
	}
	return percents, nil
}

func (p *process) residentKiB() (float64, error) { return p.status("VmRSS") }

// peakGrowthKiB is the most that resident memory rises during work, by the kernel's high-water mark.
func (p *process) peakGrowthKiB(work func() error) (float64, error) {
	const resetPeak = "5"
	if err := os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", p.pid), []byte(resetPeak), 0); err != nil {
		return 0, err
	}
	before, err := p.residentKiB()
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	peak, err := p.status("VmHWM")
	return peak - before, err
}

func (p *process) status(field string) (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.pid))
	found := regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(status)
	if err != nil || found == nil {
		return 0, fmt.Errorf("cannot read the memory of %s: it has exited", p.name)
	}
	return strconv.ParseFloat(string(found[1]), 64)
}

// divideCores chooses one core for the origin and the load, and another for the proxy. It pins the driver to the
// load's core, which every process that the driver starts inherits.
func divideCores() (loadCore, proxyCore int, err error) {
	var mask [128]byte
	if _, _, errno := syscall.Syscall(syscall.SYS_SCHED_GETAFFINITY, 0, uintptr(len(mask)), uintptr(unsafe.Pointer(&mask))); errno != 0 {
		return 0, 0, fmt.Errorf("reading the allowed cores: %w", errno)
	}
	var cores []int
	for core := range 8 * len(mask) {
		if mask[core/8]>>(core%8)&1 == 1 {
			cores = append(cores, core)
		}
	}
	if len(cores) < 2 {
		return 0, 0, errors.New("two cores are needed: one for the proxy, and one for the origin and the load")
	}
	runtime.GOMAXPROCS(1)
	if out, err := exec.Command("taskset", "-apc", strconv.Itoa(cores[0]), strconv.Itoa(os.Getpid())).CombinedOutput(); err != nil {
		return 0, 0, fmt.Errorf("taskset: %w: %s", err, out)
	}
	return cores[0], cores[len(cores)-1], nil
}
