// Works for the gate alone: what a migration costs as it starts, while it lasts, and under its fence.

package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"
)

const migrated = "7qm4w1zd"

func sampleStart(r *rig, name string) error {
	p, err := r.startProxy(name, migrated)
	if err != nil {
		return err
	}
	open, err := watchThrough(p, migrated, r.scaled(10_000))
	if err != nil {
		return err
	}

	// The GETs last for 3 s, so they outlast any start that is near its target of 1 s.
	var timings []timing
	gets := make(chan error, 1)
	go func() {
		var err error
		timings, err = pacedGets(p, cluster, 3_000, 1_000)
		gets <- err
	}()
	time.Sleep(500 * time.Millisecond)

	from := time.Now()
	err = p.startMigration(migrated)
	if err == nil {
		err = open.await(expiredAndEnded)
	}
	until := time.Now()
	if err := errors.Join(err, <-gets); err != nil {
		return err
	}
	meanwhile := slices.DeleteFunc(timings, func(t timing) bool { return t.Sent.After(until) || t.Sent.Add(t.Took).Before(from) })
	if len(meanwhile) == 0 {
		return errors.New("no GET was under way during the start; raise --scale")
	}
	title := fmt.Sprintf("From `start` until %s watches have ended (ms)", thousands(open.count))
	r.report.absolute(row{title, 1000}, name, until.Sub(from).Seconds()*1000)
	r.report.absolute(row{"Another cluster's p99 meanwhile (ms)", 50}, name, percentile(latencies(meanwhile), 99)/1000)
	return nil
}

func sampleLocal(r *rig, name string) error {
	p, err := r.startProxy(name, migrated)
	if err != nil {
		return err
	}
	if err := p.startMigration(migrated); err != nil {
		return err
	}
	expired, err := localAnswers(p, resumePath(builtIn, migrated), http.StatusGone)
	if err != nil {
		return err
	}
	refused, err := localAnswers(p, objectPath(migrated), http.StatusServiceUnavailable)
	if err != nil {
		return err
	}
	micros, err := inTurns(4, r.scaled(4_000), trial{p, smallGets(cluster)}, trial{p, expired}, trial{p, refused})
	if err != nil {
		return err
	}
	r.report.against(row{"Local 410, against a forwarded GET (µs)", 1}, name, micros[1], micros[0])
	r.report.against(row{"Local 503, against a forwarded GET (µs)", 1}, name, micros[2], micros[0])
	return nil
}

// localAnswers returns a load of requests that the gate answers by itself. It sends one first, to learn the size of
// the body.
func localAnswers(p *server, path string, status int) (load, error) {
	answer, err := p.open(p.rig.transport, http.MethodGet, path, status)
	if err != nil {
		return load{}, err
	}
	defer answer.Body.Close()
	body, err := io.ReadAll(answer.Body)
	return load{path: path, status: status, size: len(body), connections: 8, streams: 8}, err
}

func sampleFence(r *rig, name string) error {
	for _, kind := range []listKind{builtIn, custom} {
		p, err := r.startProxy(name, migrated)
		if err != nil {
			return err
		}
		if err := p.fence(kind, migrated); err != nil {
			return err
		}
		micros, err := inTurns(3, r.scaled(12), trial{p, largeLists(kind, migrated)}, trial{p, largeLists(kind, cluster)})
		if err != nil {
			return err
		}
		if err := p.resume(kind, migrated, http.StatusOK); err != nil {
			return err
		}
		title := fmt.Sprintf("Fenced 8 MB list with its version %s, against unfenced (ms)", kind.versionPlace)
		r.report.against(row{title, 2}, name, micros[0]/1000, micros[1]/1000)
	}
	return nil
}
