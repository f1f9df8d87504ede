// The list of works.

package main

import "slices"

// A work takes one sample of one subject, and adds its figures to the report.
type work struct {
	name string
	// subjects picks, given the chosen proxies, what the work is run on.
	subjects func(proxies []string) []string
	sample   func(r *rig, subject string) error
}

var works = []work{
	{"h2", everyProxy, sampleH2},
	{"h1", everyProxy, sampleH1},
	{"write", everyProxy, sampleWrite},
	{"list", everyProxy, sampleList},
	{"event", everyProxy, sampleEvent},
	{"watch", everyProxy, sampleWatch},
	{"latency", everyProxyAndNone, sampleLatency},
	{"scale", gateAlone, sampleScale},
	{"start", gateAlone, sampleStart},
	{"clusters", gateAlone, sampleClusters},
	{"local", gateAlone, sampleLocal},
	{"slow", gateAlone, sampleSlow},
	{"fence", gateAlone, sampleFence},
}

func everyProxy(proxies []string) []string { return proxies }

func everyProxyAndNone(proxies []string) []string { return slices.Concat(proxies, []string{noProxy}) }

func gateAlone(proxies []string) []string { return slices.DeleteFunc(slices.Clone(proxies), isPeer) }
