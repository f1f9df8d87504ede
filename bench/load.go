// A closed loop of like requests from Go's HTTP client, which client-go uses. Every answer is checked for its status and size.

package main

import (
	"cmp"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
)

type load struct {
	path                 string
	body                 string // to PUT; without one, requests are GETs
	status               int    // 200 if not set
	size                 int    // of each answer's body
	connections, streams int
	http1                bool
}

// cost is the server's CPU time for each request, in microseconds.
func (l load) cost(s *server, requests int) (float64, error) {
	return s.microsEach(requests, func() error { return l.run(s, requests) })
}

func (l load) run(s *server, requests int) error {
	connections, err := l.connect(s)
	if err != nil {
		return err
	}
	return inParallel(len(connections)*l.streams, requests, func(caller, _ int) error {
		return l.send(s, connections[caller%len(connections)])
	})
}

// connect opens the load's connections the first time. They stay open, as a controller's do.
func (l load) connect(s *server) ([]*http.Transport, error) {
	for len(s.connections[l]) < l.connections {
		connection := s.rig.transport.Clone()
		connection.MaxConnsPerHost, connection.Protocols = 1, new(http.Protocols)
		connection.Protocols.SetHTTP1(l.http1)
		connection.Protocols.SetHTTP2(!l.http1)
		connection.TLSClientConfig.NextProtos = nil
		if err := l.send(s, connection); err != nil {
			return nil, err
		}
		s.connections[l] = append(s.connections[l], connection)
	}
	return s.connections[l], nil
}

func (l load) send(s *server, via http.RoundTripper) error {
	method := http.MethodGet
	if l.body != "" {
		method = http.MethodPut
	}
	answer, err := ask(s.rig.ctx, via, s.headers, method, s.url(l.path), l.body, cmp.Or(l.status, http.StatusOK))
	if err != nil {
		return err
	}
	if (answer.ProtoMajor == 1) != l.http1 {
		err = fmt.Errorf("%s %s was answered over %s", method, l.path, answer.Proto)
	}
	return cmp.Or(discardExactly(answer, l.size), err)
}

// inParallel has that many callers share the numbers below count, and call do with each.
func inParallel(callers, count int, do func(caller, number int) error) error {
	var begun atomic.Int64
	var running sync.WaitGroup
	failures := make([]error, callers)
	for caller := range failures {
		running.Go(func() {
			for failures[caller] == nil {
				number := int(begun.Add(1)) - 1
				if number >= count {
					return
				}
				failures[caller] = do(caller, number)
			}
		})
	}
	running.Wait()
	return cmp.Or(failures...)
}
