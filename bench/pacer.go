// The pacer sends evenly spaced GETs on one HTTP/2 connection, without waiting for answers. It is a process of its own,
// so that the driver's watches do not delay it.

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"runtime/debug"
	"sync"
	"syscall"
	"time"
	"unsafe"
)

type timing struct {
	Sent time.Time
	Took time.Duration
}

// pacedGets runs the pacer.
func pacedGets(s *server, cluster string, requests, rate int) (timings []timing, err error) {
	cmd := command(s.rig.ctx, s.rig.self, "pacer", s.url(objectPath(cluster)), fmt.Sprint(requests), fmt.Sprint(rate))
	cmd.Dir, cmd.Stderr = s.rig.dir, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("the paced GETs failed: %w", err)
	}
	return timings, json.Unmarshal(out, &timings)
}

func runPacer(url string, requests, rate int) error {
	debug.SetGCPercent(-1) // the garbage collector's pauses would count as latency
	roots, err := readRoots()
	if err != nil {
		return err
	}
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	get := func() error {
		answer, err := ask(context.Background(), transport, tokenHeaders, http.MethodGet, url, "", http.StatusOK)
		if err != nil {
			return err
		}
		return discardExactly(answer, objectSize)
	}
	if err := get(); err != nil { // opens the connection before the timing begins
		return err
	}
	timings, err := paced(requests, rate, get)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(timings)
}

// paced calls send that many times a second, whether or not earlier calls have returned.
func paced(requests, rate int, send func() error) ([]timing, error) {
	ticks, err := ticker(time.Second / time.Duration(rate))
	if err != nil {
		return nil, err
	}
	defer ticks.Close()
	timings, failures := make([]timing, requests), make([]error, requests)
	var pending sync.WaitGroup
	for sent := 0; sent < requests; {
		var due uint64
		if err := binary.Read(ticks, binary.NativeEndian, &due); err != nil {
			return nil, err
		}
		for range min(int(due), requests-sent) {
			i, began := sent, time.Now()
			pending.Go(func() {
				failures[i] = send()
				timings[i] = timing{began, time.Since(began)}
			})
			sent++
		}
	}
	pending.Wait()
	return timings, cmp.Or(failures...)
}

// ticker returns a timerfd, because Go's timers can be a millisecond late. Each read of it gives the number of periods
// that have passed since the last read.
func ticker(period time.Duration) (*os.File, error) {
	const monotonic = 1
	fd, _, errno := syscall.Syscall(syscall.SYS_TIMERFD_CREATE, monotonic, syscall.O_NONBLOCK, 0)
	if errno == 0 {
		every := syscall.NsecToTimespec(int64(period))
		_, _, errno = syscall.Syscall6(syscall.SYS_TIMERFD_SETTIME, fd, 0, uintptr(unsafe.Pointer(&[2]syscall.Timespec{every, every})), 0, 0, 0)
	}
	if errno != 0 {
		return nil, fmt.Errorf("making a timer: %w", errno)
	}
	return os.NewFile(fd, "timer"), nil
}
