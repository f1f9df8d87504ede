// What a run shares, and the fresh processes of each sample.

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"
)

// sampleTimeout turns a proxy that hangs into an error.
const sampleTimeout = 15 * time.Minute

type setup struct {
	options
	self       string // this program, which is also the origin and the pacer
	dir        string // holds the certificates, configs and logs
	loadCore   int
	proxyCores []int
	transport  *http.Transport
	report     report
	steals     stealTally
	hasPerf    bool      // whether the work "calls" can count system calls
	entrants   []entrant // of the round under way
}

func newSetup(opts options) (s *setup, err error) {
	s = &setup{options: opts}
	if s.self, err = os.Executable(); err != nil {
		return nil, err
	}
	if s.loadCore, s.proxyCores, err = divideCores(opts.workers); err != nil {
		return nil, err
	}
	if s.dir, err = os.MkdirTemp("", "shardgate-bench-"); err != nil {
		return nil, err
	}
	roots, err := writeCertificates(s.dir)
	if err != nil {
		os.RemoveAll(s.dir)
		return nil, err
	}
	// Only a server that asks for the certificate gets it, and it means nothing without X-Remote-User.
	front, err := readFrontCertificate(s.dir)
	if err != nil {
		os.RemoveAll(s.dir)
		return nil, err
	}
	s.transport = &http.Transport{
		TLSClientConfig:       &tls.Config{RootCAs: roots, Certificates: front},
		ForceAttemptHTTP2:     true,
		ResponseHeaderTimeout: time.Minute,
	}
	return s, nil
}

// cores are all that the run uses.
func (s *setup) cores() []int { return slices.Compact(append([]int{s.loadCore}, s.proxyCores...)) }

func (s *setup) scaled(count int) int { return max(1, int(float64(count)*s.scale)) }

// A rig is the processes and connections of one sample. They all end with its context.
type rig struct {
	*setup
	ctx              context.Context
	origin           *server
	originAddresses  []string // one for each of --endpoints; the first is origin.address
	processes        []*process
	forLists         bool        // whether a peer is to be tuned for large bodies
	front, anonymous bool        // whether proxies are set up for such callers, in place of one with a token
	isReal           bool        // whether the origin is a real API server
	readyPath        string      // answers 200 once a server has started
	state            []byte      // a state.json for the gate to start with
	store            string      // a kubeconfig, if the gate is to be a replica
	shards           []realShard // if set, the gate gets these in place of the origin
}

// withRig starts an origin, calls use, and ends every process of the rig.
func (s *setup) withRig(ctx context.Context, use func(*rig) error) (err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, sampleTimeout, fmt.Errorf("no result in %v", sampleTimeout))
	r := &rig{setup: s, ctx: ctx, readyPath: objectPath(cluster)}
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		cancel()
		for _, p := range r.processes {
			<-p.ended
			if err != nil {
				err = fmt.Errorf("%w%s", err, p.lastWords())
			}
		}
		s.transport.CloseIdleConnections()
	}()
	if r.origin, err = r.startOrigin(); err != nil {
		return err
	}
	return use(r)
}
