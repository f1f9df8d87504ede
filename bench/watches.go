// A client that keeps many watches open, and counts their events.

package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"time"
)

const (
	watchesPerConnection = 50
	// Watches open a few at a time, so that memory shows what open watches hold, and not the peak of opening them.
	openers      = 4
	eventTimeout = time.Minute
)

type openWatches struct {
	proxy     *server
	count     int
	kibBefore float64
	arrivals  chan arrival
}

// An arrival is what one watch has read: an event, or its end.
type arrival int

const (
	wholeEvent arrival = iota
	expiredAndEnded
	broken
)

func (a arrival) String() string {
	return [...]string{"an event", "an ERROR 410 and its end", "a wrong event or an early end"}[a]
}

// watchThrough returns once every watch has its first event.
func watchThrough(p *server, cluster string, count int) (w *openWatches, err error) {
	w = &openWatches{proxy: p, count: count, arrivals: make(chan arrival, count)}
	if w.kibBefore, err = p.residentKiB(); err != nil {
		return nil, err
	}
	done := make(chan error, openers)
	for opener := range openers {
		go func() {
			var err error
			for first := opener * watchesPerConnection; first < count && err == nil; first += openers * watchesPerConnection {
				err = w.connect(cluster, min(watchesPerConnection, count-first))
			}
			done <- err
		}()
	}
	for range openers {
		if err := <-done; err != nil {
			return nil, err
		}
	}
	return w, w.await(wholeEvent)
}

// connect opens one connection with its watches. They end with the sample, as the proxy does.
func (w *openWatches) connect(cluster string, count int) error {
	rig := w.proxy.rig
	connection, err := rig.transport.NewClientConn(rig.ctx, "https", w.proxy.address)
	if err != nil {
		return err
	}
	for range count {
		answer, err := w.proxy.open(connection, http.MethodGet, watchPath(cluster), http.StatusOK)
		if err != nil {
			return err
		}
		go w.follow(answer.Body)
	}
	return nil
}

func (w *openWatches) follow(body io.ReadCloser) {
	defer body.Close()
	lines := bufio.NewReaderSize(body, eventSize)
	for got := wholeEvent; got == wholeEvent; {
		got = readArrival(lines)
		select {
		case w.arrivals <- got:
		case <-w.proxy.rig.ctx.Done():
			return
		}
	}
}

func readArrival(lines *bufio.Reader) arrival {
	line, err := lines.ReadSlice('\n')
	if err == nil && len(line) == eventSize {
		return wholeEvent
	}
	if bytes.Contains(line, []byte(`"ERROR"`)) && bytes.Contains(line, []byte(`"code":410`)) {
		if _, err := lines.ReadByte(); err == io.EOF {
			return expiredAndEnded
		}
	}
	return broken
}

// await returns once the same thing has arrived for every watch.
func (w *openWatches) await(want arrival) error {
	timeout := time.After(eventTimeout)
	for arrived := range w.count {
		select {
		case got := <-w.arrivals:
			if got != want {
				return fmt.Errorf("a watch got %v instead of %v", got, want)
			}
		case <-timeout:
			return fmt.Errorf("only %d of %d watches got %v within %v", arrived, w.count, want, eventTimeout)
		case <-w.proxy.rig.ctx.Done():
			return w.proxy.rig.ctx.Err()
		}
	}
	return nil
}

// broadcast waits for its event to reach every watch, so that no proxy can send two events in one write.
func (w *openWatches) broadcast() error {
	if _, err := w.proxy.rig.origin.call(http.MethodPost, broadcastPath, http.StatusOK); err != nil {
		return err
	}
	return w.await(wholeEvent)
}

// eventCost is the proxy's CPU time for one event to one watch, in microseconds, after one broadcast to warm up.
func (w *openWatches) eventCost(broadcasts int) (float64, error) {
	if err := w.broadcast(); err != nil {
		return 0, err
	}
	return w.proxy.microsEach(broadcasts*w.count, func() error {
		for range broadcasts {
			if err := w.broadcast(); err != nil {
				return err
			}
		}
		return nil
	})
}

// kibEach is how far the proxy's resident memory has grown for each watch.
func (w *openWatches) kibEach() (float64, error) {
	now, err := w.proxy.residentKiB()
	return (now - w.kibBefore) / float64(w.count), err
}
