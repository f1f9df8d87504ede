// The pacer sends a GET each millisecond on one HTTP/2 connection, without waiting for answers. h2load cannot do
// this, because its coarse timers send requests in clumps. The pacer is a process of its own, so that the driver's
// watches do not delay it.

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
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
func pacedGets(s *server, cluster string, requests int) (timings []timing, err error) {
	cmd := command(s.rig.ctx, s.rig.self, "pacer", s.url(objectPath(cluster)), fmt.Sprint(requests))
	cmd.Dir, cmd.Stderr = s.rig.dir, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("the paced GETs failed: %w", err)
	}
	return timings, json.Unmarshal(out, &timings)
}

func runPacer(url string, requests int) error {
	debug.SetGCPercent(-1) // the garbage collector's pauses would count as latency
	roots, err := readRoots()
	if err != nil {
		return err
	}
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	if _, err := timeGet(transport, url); err != nil { // opens the connection before the timing begins
		return err
	}

	ticks, err := ticker(time.Millisecond)
	if err != nil {
		return err
	}
	timings, failures := make([]timing, requests), make([]error, requests)
	var pending sync.WaitGroup
	for sent := 0; sent < requests; {
		var due uint64
		if err := binary.Read(ticks, binary.NativeEndian, &due); err != nil {
			return err
		}
		for range min(int(due), requests-sent) {
			i := sent
			pending.Go(func() { timings[i], failures[i] = timeGet(transport, url) })
			sent++
		}
	}
	pending.Wait()
	if err := cmp.Or(failures...); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(timings)
}

func timeGet(via http.RoundTripper, url string) (timing, error) {
	sent := time.Now()
	answer, err := ask(context.Background(), via, tokenHeaders, http.MethodGet, url, http.StatusOK)
	if err != nil {
		return timing{}, err
	}
	defer answer.Body.Close()
	size, err := io.Copy(io.Discard, answer.Body)
	if err == nil && size != objectSize {
		err = fmt.Errorf("GET %s got %d bytes instead of %d", url, size, objectSize)
	}
	return timing{sent, time.Since(sent)}, err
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
