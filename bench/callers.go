// The HTTP/2 GET on other paths through the gate: behind a front proxy, over a floor, and with no credential.

package main

import (
	"errors"
	"net/http"
)

func sampleFront(r *rig, name string) error {
	r.front = true
	p, err := r.startProxy(name)
	if err != nil {
		return err
	}
	if err := compareStarted(p, row{"2 KB GET, HTTP/2, behind a front proxy (µs)", h2Target}, smallGets(cluster), smallTurn, 1); err != nil {
		return err
	}
	uncertified := r.transport.Clone()
	defer uncertified.CloseIdleConnections()
	uncertified.TLSClientConfig.Certificates = nil
	if answer, err := p.open(uncertified, http.MethodGet, objectPath(cluster), http.StatusOK); err == nil {
		answer.Body.Close()
		return errors.New("the proxy passed on an identity that came with no certificate")
	}
	return nil
}

// sampleFloor gives the peers the plain GET.
func sampleFloor(r *rig, name string) error {
	p, err := r.startProxy(name)
	if err != nil {
		return err
	}
	if isGate(name) {
		if err := p.setFloor(cluster); err != nil {
			return err
		}
	}
	return compareStarted(p, row{"2 KB GET, HTTP/2, on a cluster with a floor (µs)", h2Target}, smallGets(cluster), smallTurn, 1)
}

func (r *rig) allowAnonymous() error {
	r.anonymous = true
	_, err := r.origin.call(http.MethodPost, allowAnonymousPath, http.StatusOK)
	return err
}

func sampleAnonymous(r *rig, name string) error {
	if err := r.allowAnonymous(); err != nil {
		return err
	}
	return compareRequests(r, name, row{"2 KB GET, HTTP/2, anonymous (µs)", ratioOnly}, smallGets(cluster), smallTurn, 1)
}

func sampleAnonymousWatch(r *rig, name string) error {
	if err := r.allowAnonymous(); err != nil {
		return err
	}
	return compareWatches(r, name, row{"Open watch, anonymous (KiB)", ratioOnly})
}
