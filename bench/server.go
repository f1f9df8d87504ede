// Starts the origin, and the proxies from the templates in proxies/.

package main

import (
	"crypto/rand"
	"crypto/tls"
	"embed"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/template"
	"time"
)

// The subjects of a work that are not peers.
const (
	gate     = "shardgate"
	baseline = "baseline" // the second gate binary, from --baseline
	noProxy  = "no proxy"
)

var proxyNames = []string{"nginx", "haproxy", "traefik", gate}

func isGate(subject string) bool { return subject == gate || subject == baseline }

func isPeer(subject string) bool { return !isGate(subject) && subject != noProxy }

//go:embed proxies
var templates embed.FS

// A server is the origin or a proxy.
type server struct {
	*process
	rig         *rig
	address     string
	config      config
	headers     [][2]string // of each request to it
	connections map[load][]*http.Transport
}

// config fills the templates.
type config struct {
	Dir, Certs            string
	Listen, Admin, Origin string
	Kind, BasePath        string   // of the gate's shard
	Endpoints             []string // if set, the gate gets these in place of Origin
	Clusters              []string // declared in the gate's config; the gate serves undeclared clusters too
	Shards                []realShard
	Store, DefaultCluster string
	Workers               int
	Faults                bool
	ForLists              bool
	Front, Anonymous      bool
}

func (r *rig) startOrigin() (*server, error) {
	addresses, err := freeAddresses(r.endpoints)
	if err != nil {
		return nil, err
	}
	r.originAddresses = addresses
	return r.serve("origin", addresses[0], append([]string{r.self, "origin"}, addresses...)...)
}

func (r *rig) startProxy(name string, moreClusters ...string) (*server, error) {
	if name == noProxy {
		return r.origin, nil
	}
	dir, err := os.MkdirTemp(r.dir, name)
	if err != nil {
		return nil, err
	}
	addresses, err := freeAddresses(2)
	if err != nil {
		return nil, err
	}
	c := config{
		Dir: dir, Certs: r.dir,
		Listen: addresses[0], Admin: addresses[1], Origin: r.origin.address,
		Clusters: append([]string{cluster}, moreClusters...),
		Workers:  r.workers, ForLists: r.forLists, Front: r.front, Anonymous: r.anonymous,
		Faults: r.state != nil, Store: r.store, Shards: r.shards,
	}
	// The gate strips the cluster's prefix for a plain API server, and the origin expects it.
	if c.Kind = r.kind; r.isReal {
		c.Kind, c.DefaultCluster = "kubernetes", cluster
	} else if r.kind == "kubernetes" {
		c.BasePath = "/clusters/" + cluster
	}
	// The baseline keeps `url`, because an older binary does not know `urls`.
	if name == gate && r.endpoints > 1 && !r.isReal {
		c.Endpoints = r.originAddresses
	}
	if err := c.write(name); err != nil {
		return nil, err
	}
	if r.state != nil {
		err = c.writeState("state.json", r.state)
	} else if r.store != "" {
		err = c.writeState("admin.token", []byte(rand.Text()+rand.Text())) // replicas make none
	}
	if err != nil {
		return nil, err
	}
	args := map[string][]string{
		"nginx":   {"nginx", "-e", "stderr", "-p", dir, "-c", filepath.Join(dir, "nginx.conf")},
		"haproxy": {"haproxy", "-db", "-f", filepath.Join(dir, "haproxy.cfg")},
		"traefik": {"traefik", "--configFile", filepath.Join(dir, "traefik.yaml")},
		gate:      {r.gate, "serve", "--config", filepath.Join(dir, "shardgate.yaml")},
		baseline:  {r.baseline, "serve", "--config", filepath.Join(dir, "shardgate.yaml")},
	}[name]
	p, err := r.serve(name, c.Listen, slices.Concat([]string{"taskset", "-c", commaList(r.proxyCores)}, args)...)
	if err != nil {
		return nil, err
	}
	p.config = c
	if r.front {
		p.headers = frontHeaders
	} else if r.anonymous {
		p.headers = anonymousHeaders
	}
	if name == "nginx" && r.workers > 1 {
		return p, p.findWorkers(r.workers)
	}
	return p, nil
}

// startWarmProxy starts a proxy for a sample of memory, and sends a few requests so that its code is paged in. They go
// one at a time, because a heavier load would leave freed memory that the sample could reuse without growing.
func (r *rig) startWarmProxy(name string) (*server, error) {
	p, err := r.startProxy(name)
	if err != nil {
		return nil, err
	}
	// A connection reaches only one worker, chosen by chance, so two workers take several.
	for range 1 + 7*(r.workers-1) {
		if err := (load{path: objectPath(cluster), size: objectSize, connections: 1, streams: 1}).run(p, 50); err != nil {
			return nil, err
		}
		clear(p.connections)
	}
	return p, nil
}

func (c config) write(name string) error {
	if isGate(name) {
		name = gate // both binaries use the same template
	}
	files, err := template.ParseFS(templates, "proxies/"+name+"*")
	if err != nil {
		return err
	}
	for _, file := range files.Templates() {
		var text strings.Builder
		if err := file.Execute(&text, c); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(c.Dir, file.Name()), []byte(text.String()), 0o600); err != nil {
			return err
		}
	}
	return nil
}

// serve starts a server, and waits until it answers with the protocols that every server is to use.
func (r *rig) serve(name, address string, args ...string) (*server, error) {
	p, err := r.start(name, args...)
	if err != nil {
		return nil, err
	}
	s := &server{process: p, rig: r, address: address, headers: tokenHeaders, connections: map[load][]*http.Transport{}}
	for deadline := time.Now().Add(time.Minute); ; {
		answer, err := s.call(http.MethodGet, r.readyPath, http.StatusOK)
		switch {
		case err == nil && (answer.ProtoMajor != 2 || answer.TLS.CipherSuite != tls.TLS_AES_128_GCM_SHA256):
			return nil, fmt.Errorf("%s chose %s with %s, and not HTTP/2 with %s",
				name, answer.Proto, tls.CipherSuiteName(answer.TLS.CipherSuite), cipher)
		case err == nil:
			return s, nil
		case time.Now().After(deadline):
			return nil, fmt.Errorf("%s did not get ready: %w", name, err)
		}
		select {
		case <-p.ended:
			return nil, fmt.Errorf("%s exited as it started", name)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func freeAddresses(count int) (addresses []string, err error) {
	for range count {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close() // each stays open until the return, so that no port is given twice
		addresses = append(addresses, listener.Addr().String())
	}
	return addresses, nil
}
