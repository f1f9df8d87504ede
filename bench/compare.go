// The works that compare the gate's CPU time and memory with its peers'.

package main

import "fmt"

const (
	cluster  = "2xj8f9k3"
	watches  = 5_000
	h2Target = 0.7
	// smallTurn is the small requests in one turn.
	smallTurn = 4_000
)

func smallGets(cluster string) load {
	return load{path: objectPath(cluster), size: objectSize, connections: 8, streams: 8}
}

func smallH1Gets(cluster string) load {
	return load{path: objectPath(cluster), size: objectSize, connections: 32, streams: 1, http1: true}
}

func largeLists(kind listKind, cluster string) load {
	return load{path: kind.path(cluster, listItems), size: kind.size(listItems), connections: 4, streams: 1}
}

func sampleH2(r *rig, name string) error {
	title := "2 KB GET, HTTP/2, 8 connections x 8 streams (µs)"
	return compareRequests(r, name, row{title, h2Target}, smallGets(cluster), smallTurn, 1)
}

func sampleH1(r *rig, name string) error {
	return compareRequests(r, name, row{"2 KB GET, HTTP/1.1, 32 connections (µs)", 0.8}, smallH1Gets(cluster), smallTurn, 1)
}

func sampleWrite(r *rig, name string) error {
	puts := smallGets(cluster)
	puts.body = string(object(0, objectSize))
	return compareRequests(r, name, row{"2 KB PUT, HTTP/2, 8 connections x 8 streams (µs)", 0.8}, puts, smallTurn, 1)
}

func sampleList(r *rig, name string) error {
	r.forLists = true
	return compareRequests(r, name, row{"8 MB list (ms)", 0.6}, largeLists(builtIn, cluster), 24, 1000)
}

// compareRequests warms a proxy up, and enters it for turns of that many requests. Its figure is the CPU time for one.
// microsPerUnit converts that time to the row's unit: 1 for µs, 1000 for ms.
func compareRequests(r *rig, name string, row row, load load, requests int, microsPerUnit float64) error {
	p, err := r.startProxy(name)
	if err != nil {
		return err
	}
	return compareStarted(p, row, load, requests, microsPerUnit)
}

func compareStarted(p *server, row row, load load, requests int, microsPerUnit float64) error {
	r := p.rig
	p.enter(row, func() (float64, error) {
		micros, err := load.cost(p, r.scaled(requests))
		return micros / microsPerUnit, err
	})
	return load.run(p, r.scaled(requests/2))
}

func sampleEvent(r *rig, name string) error {
	open, err := watchesOnFreshProxy(r, name, r.scaled(watches))
	if err != nil {
		return err
	}
	title := fmt.Sprintf("1 KB event, to each of %s watches (µs)", thousands(open.count))
	open.proxy.enter(row{title, 0.85}, func() (float64, error) { return open.eventCost(2) })
	return nil
}

func sampleWatch(r *rig, name string) error {
	return compareWatches(r, name, row{"Open watch, 50 to a connection (KiB)", 0.8})
}

func compareWatches(r *rig, name string, row row) error {
	open, err := watchesOnFreshProxy(r, name, r.scaled(watches))
	if err != nil {
		return err
	}
	kib, err := open.kibEach()
	if err != nil {
		return err
	}
	r.report.compare(row, name, kib)
	return open.broadcast() // fails if a watch has ended, which would have lowered the figure
}

func watchesOnFreshProxy(r *rig, name string, count int) (*openWatches, error) {
	p, err := r.startWarmProxy(name)
	if err != nil {
		return nil, err
	}
	return watchThrough(p, cluster, count)
}
