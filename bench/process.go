// Starts processes, and reads what they use from Linux.

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"
)

type process struct {
	name    string
	pid     int
	workers []int // the processes that it has forked
	log     string
	ended   chan struct{}
}

// command prepares a process that is killed when the context ends, or if the driver dies first.
func command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// start runs a program until the sample ends. Only nginx may fork: see findWorkers.
func (r *rig) start(name string, args ...string) (*process, error) {
	log, err := os.CreateTemp(r.dir, name+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := command(r.ctx, args...)
	if name == "nginx" && r.workers > 1 {
		// A master that is killed leaves its workers running. On SIGTERM it ends them, and waits for them.
		cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	}
	threads := 1
	if slices.Contains(proxyNames, name) {
		threads = r.workers
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr = r.dir, log, log
	cmd.Env = append(os.Environ(), fmt.Sprint("GOMAXPROCS=", threads))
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

// findWorkers waits until the process has that many children, which are measured with it from then on.
func (p *process) findWorkers(count int) error {
	for range 500 {
		children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", p.pid))
		if err != nil {
			return err
		}
		if fields := strings.Fields(string(children)); len(fields) == count {
			p.workers = make([]int, count)
			for i, field := range fields {
				p.workers[i], _ = strconv.Atoi(field) // the kernel writes only numbers
			}
			return nil
		}
		time.Sleep(20 * time.Millisecond)
	}
	return fmt.Errorf("%s did not start %d workers", p.name, count)
}

func (p *process) pids() []int { return append([]int{p.pid}, p.workers...) }

// commaList writes numbers as taskset and perf take them.
func commaList(numbers []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", ",")
}

func (p *process) lastWords() string {
	log, _ := os.ReadFile(p.log)
	if len(log) == 0 {
		return ""
	}
	lines := strings.Split(strings.TrimSpace(string(log)), "\n")
	return fmt.Sprintf("\n%s last logged:\n  %s", p.name, strings.Join(lines[max(0, len(lines)-5):], "\n  "))
}

// cpuTime adds up processes' CPU clocks: user and system time in nanoseconds, also of threads that have ended.
func cpuTime(pids []int) (sum time.Duration, err error) {
	for _, pid := range pids {
		clock := ^pid<<3 | 2 // as clock_getcpuclockid(3) makes it
		var spent syscall.Timespec
		if _, _, errno := syscall.Syscall(syscall.SYS_CLOCK_GETTIME, uintptr(clock), uintptr(unsafe.Pointer(&spent)), 0); errno != 0 {
			return 0, fmt.Errorf("reading the CPU time of process %d: %w", pid, errno)
		}
		sum += time.Duration(spent.Nano())
	}
	return sum, nil
}

// microsEach is the CPU time that the process spends during work, for each of its units.
func (p *process) microsEach(units int, work func() error) (float64, error) {
	before, err := cpuTime(p.pids())
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := cpuTime(p.pids())
	return float64(after-before) / float64(time.Microsecond) / float64(units), err
}

// percentBusy is the CPU time of each group of processes during work, in percent of the time that work takes.
func percentBusy(groups [][]int, work func() error) ([]float64, error) {
	percents := make([]float64, len(groups))
	before := make([]time.Duration, len(groups))
	var err error
	for i, pids := range groups {
		if before[i], err = cpuTime(pids); err != nil {
			return nil, err
		}
	}
	from := time.Now()
	if err := work(); err != nil {
		return nil, err
	}
	elapsed := time.Since(from)
	for i, pids := range groups {
		after, err := cpuTime(pids)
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

// status adds up a field of the process and its workers.
func (p *process) status(field string) (sum float64, err error) {
	for _, pid := range p.pids() {
		value, ok := readStatus(fmt.Sprintf("/proc/%d/status", pid), field)
		if !ok {
			return 0, fmt.Errorf("cannot read the memory of %s: it has exited", p.name)
		}
		sum += value
	}
	return sum, nil
}

func readStatus(path, field string) (value float64, ok bool) {
	status, _ := os.ReadFile(path)
	_, rest, _ := strings.Cut(string(status), "\n"+field+":")
	_, err := fmt.Sscan(rest, &value)
	return value, err == nil
}

// divideCores chooses one core for the origin and the load, and one for each of the proxy's workers. If there are
// too few, the first worker's core is the load's. It pins the driver to the load's core,
// which every process that the driver starts inherits.
func divideCores(workers int) (loadCore int, proxyCores []int, err error) {
	var mask [128]byte
	if _, _, errno := syscall.Syscall(syscall.SYS_SCHED_GETAFFINITY, 0, uintptr(len(mask)), uintptr(unsafe.Pointer(&mask))); errno != 0 {
		return 0, nil, fmt.Errorf("reading the allowed cores: %w", errno)
	}
	var cores []int
	for core := range 8 * len(mask) {
		if mask[core/8]>>(core%8)&1 == 1 {
			cores = append(cores, core)
		}
	}
	if len(cores) < 2 {
		return 0, nil, errors.New("two cores are needed: one for the proxy, and one for the origin and the load")
	}
	runtime.GOMAXPROCS(1)
	if out, err := exec.Command("taskset", "-apc", strconv.Itoa(cores[0]), strconv.Itoa(os.Getpid())).CombinedOutput(); err != nil {
		return 0, nil, fmt.Errorf("taskset: %w: %s", err, out)
	}
	return cores[0], cores[len(cores)-workers:], nil
}
