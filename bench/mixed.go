// The work "mixed": what a proxy adds to a real API server, under a control plane's mix of requests.

package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Of each ten requests, four renew a Lease, five get a ConfigMap, and one updates a ConfigMap.
	mixedRate    = 200
	mixedSeconds = 3
	// mixedClients each have one connection, a Lease, a ConfigMap, and a watch of all ConfigMaps.
	mixedClients = 21

	leases     = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
	configMaps = "/api/v1/namespaces/default/configmaps"
)

var (
	versionField = regexp.MustCompile(`"resourceVersion":"(\d+)"`)
	// mixedSerial numbers the requests of all turns.
	mixedSerial atomic.Int64
)

// runMixed has all subjects take turns before one API server.
func runMixed(r *rig, subjects []string) (err error) {
	if r.origin, _, err = r.startAPIServer(); err != nil {
		return err
	}
	r.isReal = true
	clients := make([]*mixedClient, mixedClients)
	for i := range clients {
		clients[i] = &mixedClient{name: fmt.Sprint("client-", i)}
		if err := clients[i].create(r.origin); err != nil {
			return err
		}
	}
	var proxies []*server
	for _, subject := range subjects {
		p, err := r.startProxy(subject)
		if err != nil {
			return err
		}
		proxies = append(proxies, p)
	}
	// The first turn only warms up.
	for turn := -1; turn < r.rounds*turnsPerRound; turn++ {
		r.report.beside.round = turn
		for i, p := range proxies {
			if err := mixedTurn(p, subjects[i], clients, turn >= 0); err != nil {
				return fmt.Errorf("%s: %w", subjects[i], err)
			}
		}
		slices.Reverse(proxies)
		slices.Reverse(subjects)
	}
	return nil
}

func mixedTurn(p *server, subject string, clients []*mixedClient, counts bool) error {
	r := p.rig
	ctx, stop := context.WithCancel(r.ctx)
	defer stop()
	requests := 10 * r.scaled(mixedSeconds*mixedRate/10)
	events := make(chan struct{}, len(clients)*(requests/10+len(clients)))
	for _, c := range clients {
		if err := c.connect(ctx, p, events); err != nil {
			return err
		}
		defer c.connection.Close()
	}
	awaitEvents := func(each int) error {
		for range each * len(clients) {
			select {
			case <-events:
			case <-time.After(eventTimeout):
				return fmt.Errorf("a watch has missed an event")
			}
		}
		return nil
	}
	// Each watch begins with all ConfigMaps.
	if err := awaitEvents(len(clients)); err != nil {
		return err
	}
	var timings []timing
	busy, err := percentBusy([][]int{r.origin.pids(), p.pids()}, func() (err error) {
		timings, err = paced(requests, mixedRate, func() error {
			serial := int(mixedSerial.Add(1))
			return clients[serial%len(clients)].send(p, serial)
		})
		if err != nil {
			return err
		}
		return awaitEvents(requests / 10)
	})
	if err != nil || !counts {
		return err
	}
	total := busy[0]
	if subject != noProxy {
		total += busy[1]
		r.report.compare(row{"Real API server, mixed load: CPU of the proxy (% of a core)", ratioOnly}, subject, busy[1])
	}
	r.report.compare(row{"Real API server, mixed load: CPU of proxy and server (% of a core)", ratioOnly}, subject, total)
	for _, percent := range []int{50, 99} {
		r.report.latency("Real API server, mixed load", percent, subject, percentile(latencies(timings), percent))
	}
	return nil
}

type mixedClient struct {
	name       string
	connection *http.ClientConn
	renewing   sync.Mutex
	version    string // of its Lease
}

func (c *mixedClient) create(s *server) error {
	if err := s.write(s.rig.transport, http.MethodPost, configMaps, configMap(c.name, 0), http.StatusCreated); err != nil {
		return err
	}
	return c.writeLease(s, s.rig.transport, http.MethodPost, leases, http.StatusCreated)
}

// connect opens the client's connection and its watch, which reports each event.
func (c *mixedClient) connect(ctx context.Context, p *server, events chan<- struct{}) (err error) {
	if c.connection, err = p.rig.transport.NewClientConn(ctx, "https", p.address); err != nil {
		return err
	}
	answer, err := ask(ctx, c.connection, p.headers, http.MethodGet, p.url(configMaps+"?watch=true"), "", http.StatusOK)
	if err != nil {
		return err
	}
	go func() {
		defer answer.Body.Close()
		for lines := bufio.NewScanner(answer.Body); lines.Scan(); {
			events <- struct{}{}
		}
	}()
	return nil
}

func (c *mixedClient) send(p *server, serial int) error {
	switch {
	case serial%10 == 0:
		return p.write(c.connection, http.MethodPut, configMaps+"/"+c.name, configMap(c.name, serial), http.StatusOK)
	case serial%2 == 0:
		return c.writeLease(p, c.connection, http.MethodPut, leases+"/"+c.name, http.StatusOK)
	default:
		return p.write(c.connection, http.MethodGet, configMaps+"/"+c.name, "", http.StatusOK)
	}
}

func (c *mixedClient) writeLease(s *server, via http.RoundTripper, method, path string, want int) error {
	c.renewing.Lock()
	defer c.renewing.Unlock()
	lease := fmt.Sprintf(`{"metadata":{"name":%q,"resourceVersion":%q},"spec":{"holderIdentity":%[1]q,"leaseDurationSeconds":40,"renewTime":%[3]q}}`,
		c.name, c.version, time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
	answer, err := ask(s.rig.ctx, via, s.headers, method, s.url(path), lease, want)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	body, err := io.ReadAll(answer.Body)
	version := versionField.FindSubmatch(body)
	if version == nil {
		return fmt.Errorf("a Lease came back as %q: %v", body, err)
	}
	c.version = string(version[1])
	return nil
}
