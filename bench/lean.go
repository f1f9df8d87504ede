// The lean client sends 2 KB GETs over HTTP/2 at rates that the pacer cannot reach. The pacer uses Go's HTTP client,
// which costs about as much as the origin, and the two share a core. h2load is cheap, but it sends paced requests in
// clumps, and times each from when it was sent, which hides the wait of one that was held back.

package main

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"os"
	"runtime/debug"
	"syscall"
	"time"
	"unsafe"
)

const (
	leanConnections = 8
	answerTimeout   = 30 * time.Second
)

// A leanJob is what the driver asks of the lean client, which runs as a process of its own.
type leanJob struct {
	Address, Path string
	Headers       [][2]string
	Front         bool // whether to present the front proxy's certificate
	// Streams limits the requests under way on each connection. A request that is due waits for a free stream.
	Streams int
	// Rate is the requests that fall due each second, evenly spaced. At 0 all are due at once, so each answer releases
	// the next request: a closed loop.
	Rate int
	// Warmup requests go first, and are left out of the result.
	Warmup, Requests int
	// ProxyPIDs and OriginPIDs are the processes whose CPU time is reported.
	ProxyPIDs, OriginPIDs []int
}

type leanResult struct {
	Rate float64 // answers a second
	// P50 and P99 are the microseconds from when a request was due until its answer ended.
	P50, P99 float64
	// LateP50 and LateP99 are the microseconds from when a request was due until the client began to send it.
	LateP50, LateP99 float64
	// These are CPU times, in percent of the time that passed.
	ProxyBusy, OriginBusy, ClientBusy float64
	RealTime                          bool // whether the client was allowed real-time priority
}

// leanGets runs the lean client against a server. It fills in the job's addresses and processes.
func leanGets(s *server, job leanJob) (result leanResult, err error) {
	job.Address, job.Path, job.ProxyPIDs, job.OriginPIDs = s.address, objectPath(cluster), s.pids(), s.rig.origin.pids()
	job.Headers, job.Front = s.headers, s.config.Front
	encoded, err := json.Marshal(job)
	if err != nil {
		return result, err
	}
	cmd := command(s.rig.ctx, s.rig.self, "lean", string(encoded))
	cmd.Dir, cmd.Stderr = s.rig.dir, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return result, fmt.Errorf("the lean client failed: %w", err)
	}
	err = json.Unmarshal(out, &result)
	return result, err
}

type leanClient struct {
	leanJob
	connections    []*h2Connection
	entries        []pollEntry // one for each connection
	began          time.Time
	sent, answered int
	turn           int             // the connection that is offered the next request
	late, took     []time.Duration // by request, from when it was due
}

func runLeanClient(encodedJob string) error {
	debug.SetGCPercent(-1) // the garbage collector's pauses would count as latency
	c := &leanClient{}
	if err := json.Unmarshal([]byte(encodedJob), &c.leanJob); err != nil {
		return err
	}
	if err := c.connect(); err != nil {
		return err
	}
	total := c.Warmup + c.Requests
	c.late, c.took = make([]time.Duration, total), make([]time.Duration, total)
	result := leanResult{RealTime: wakePromptly()}

	c.began = time.Now()
	if err := c.runUntil(c.Warmup); err != nil {
		return err
	}
	from, answeredBefore := time.Now(), c.answered
	busy, err := percentBusy([][]int{c.ProxyPIDs, c.OriginPIDs, {os.Getpid()}}, func() error { return c.runUntil(total) })
	if err != nil {
		return err
	}
	result.Rate = float64(total-answeredBefore) / time.Since(from).Seconds()
	result.ProxyBusy, result.OriginBusy, result.ClientBusy = busy[0], busy[1], busy[2]
	took, late := c.took[c.Warmup:], c.late[c.Warmup:]
	result.P50, result.P99 = percentile(took, 50), percentile(took, 99)
	result.LateP50, result.LateP99 = percentile(late, 50), percentile(late, 99)
	return json.NewEncoder(os.Stdout).Encode(result)
}

func (c *leanClient) connect() error {
	roots, err := readRoots()
	if err != nil {
		return err
	}
	config := &tls.Config{RootCAs: roots, ServerName: "localhost", NextProtos: []string{"h2"}}
	if c.Front {
		if config.Certificates, err = readFrontCertificate("."); err != nil {
			return err
		}
	}
	for range leanConnections {
		connection, err := dialH2(c.Address, c.Path, c.Headers, config)
		if err != nil {
			return err
		}
		c.connections, c.entries = append(c.connections, connection), append(c.entries, connection.socket.pollEntry())
	}
	return nil
}

// wakePromptly keeps the client's own delays out of the latency. It turns off the 50 µs by which Linux may postpone a
// timer, and asks for real-time priority, so that the client need not wait for the origin to leave the core. It
// returns whether Linux granted that priority, which takes root or a limit from `ulimit -r`.
func wakePromptly() bool {
	const schedFIFO = 1
	priority := int32(1)
	_, _, _ = syscall.AllThreadsSyscall(syscall.SYS_PRCTL, syscall.PR_SET_TIMERSLACK, 1, 0) // a failure shows as lateness
	_, _, errno := syscall.AllThreadsSyscall(syscall.SYS_SCHED_SETSCHEDULER, 0, schedFIFO, uintptr(unsafe.Pointer(&priority)))
	return errno == 0
}

// overdue is how long ago a request fell due. It is negative until then.
func (c *leanClient) overdue(request int) time.Duration {
	elapsed := time.Since(c.began)
	if c.Rate == 0 {
		return elapsed
	}
	return elapsed - time.Duration(request)*time.Second/time.Duration(c.Rate)
}

// runUntil sends and receives until that many requests have their answers.
func (c *leanClient) runUntil(answers int) error {
	lastAnswer := time.Now()
	record := func(request int) {
		c.took[request], lastAnswer = c.overdue(request), time.Now()
		c.answered++
	}
	for c.answered < answers {
		if time.Since(lastAnswer) > answerTimeout {
			return fmt.Errorf("no answer in %v, after %d of %d", answerTimeout, c.answered, len(c.took))
		}
		if err := c.sendDue(); err != nil {
			return err
		}
		wait := answerTimeout
		if c.canSend() {
			wait = -c.overdue(c.sent)
		}
		if err := poll(c.entries, wait); err != nil {
			return err
		}
		for i, connection := range c.connections {
			if c.entries[i].occurred == 0 {
				continue
			}
			if err := connection.readAnswers(record); err != nil {
				return err
			}
		}
	}
	return nil
}

// canSend is whether a request is left to send, and a stream is free for it.
func (c *leanClient) canSend() bool {
	return c.sent < len(c.took) && c.sent-c.answered < leanConnections*c.Streams
}

// sendDue sends the requests that are due, on the connections in turn.
func (c *leanClient) sendDue() error {
	for c.canSend() && c.overdue(c.sent) >= 0 {
		if connection := c.connections[c.turn]; len(connection.streams) < c.Streams {
			c.late[c.sent] = c.overdue(c.sent)
			connection.queueGet(c.sent)
			c.sent++
		}
		c.turn = (c.turn + 1) % leanConnections
	}
	for _, connection := range c.connections {
		if err := connection.flush(); err != nil {
			return err
		}
	}
	return nil
}
