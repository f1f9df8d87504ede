// The origin: a stand-in for an API server, built on Go's HTTP server as the real one is. It runs as a process of its own.

package main

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
)

const (
	broadcastPath      = "/broadcast"
	allowAnonymousPath = "/allow-anonymous"
)

func objectPath(cluster string) string {
	return "/clusters/" + cluster + builtIn.collection + "/settings"
}

func watchPath(cluster string) string {
	return "/clusters/" + cluster + builtIn.collection + "?allowWatchBookmarks=true&resourceVersion=" + listVersion + "&watch=true"
}

// path asks for a list of exactly that many items.
func (k listKind) path(cluster string, items int) string {
	return fmt.Sprintf("/clusters/%s%s?limit=%d", cluster, k.collection, items)
}

type origin struct {
	object, firstEvent []byte
	items              func() []byte
	next               atomic.Pointer[broadcast]
	allowsAnonymous    atomic.Bool
}

// A broadcast is one event for every watch. Broadcasts form a linked list, so a slow watch can follow at its own pace
// and miss none.
type broadcast struct {
	number int
	sent   chan struct{} // closed once event and next are set
	event  []byte
	next   *broadcast
}

func serveOrigin(addresses []string) error {
	o := &origin{object: object(0, objectSize), firstEvent: event(0), items: sync.OnceValue(items)}
	o.next.Store(&broadcast{sent: make(chan struct{})})

	routes := http.NewServeMux()
	routes.HandleFunc("GET "+objectPath("{cluster}"), func(w http.ResponseWriter, _ *http.Request) { w.Write(o.object) })
	routes.HandleFunc("PUT "+objectPath("{cluster}"), update)
	routes.HandleFunc("GET /clusters/{cluster}"+builtIn.collection, o.collection(builtIn))
	routes.HandleFunc("GET /clusters/{cluster}"+custom.collection, o.collection(custom))
	routes.HandleFunc("POST /clusters/{cluster}/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
	routes.HandleFunc("POST "+broadcastPath, o.broadcast)
	routes.HandleFunc("POST "+stopCollectingPath, serveStopCollecting)
	routes.HandleFunc("POST "+allowAnonymousPath, func(http.ResponseWriter, *http.Request) { o.allowsAnonymous.Store(true) })
	roots, err := readRoots()
	if err != nil {
		return err
	}
	server := http.Server{
		Handler:   o.withUsualHeaders(routes),
		TLSConfig: &tls.Config{MinVersion: tls.VersionTLS13, ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: roots},
	}
	// Every port is open before any is served, so an answer on one shows that all are ready.
	var listeners []net.Listener
	for _, address := range addresses {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		listeners = append(listeners, listener)
	}
	failed := make(chan error, len(listeners))
	for _, listener := range listeners {
		go func() { failed <- server.ServeTLS(listener, "server.crt", "server.key") }()
	}
	return <-failed
}

// fromFrontProxy is whether a request has the measured proxy's certificate, and all of the identity in frontHeaders.
func fromFrontProxy(r *http.Request) bool {
	return len(r.TLS.PeerCertificates) > 0 && r.TLS.PeerCertificates[0].Subject.CommonName == proxyName &&
		r.Header.Get("X-Remote-User") != "" && len(r.Header["X-Remote-Group"]) == 3 && r.Header.Get(clusterExtra) == cluster
}

func (o *origin) withUsualHeaders(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// A gate with several endpoints probes each, with no token.
		if r.URL.Path == "/readyz" {
			io.WriteString(w, "ok")
			return
		}
		// This check keeps a proxy from saving work by dropping the credential, or by falling back to another cipher.
		anonymous := r.Header.Get("Authorization") == "" && !fromFrontProxy(r)
		if (anonymous && !o.allowsAnonymous.Load()) || r.TLS.CipherSuite != tls.TLS_AES_128_GCM_SHA256 {
			http.Error(w, "the origin wants a credential, and "+cipher, http.StatusUnauthorized)
			return
		}
		header := w.Header()
		if anonymous && r.ProtoMajor == 2 {
			header.Set("Connection", "close") // as an API server does; Go then sends GOAWAY
		}
		header.Set("Audit-Id", cmp.Or(r.Header.Get("Audit-Id"), uid(rand.Uint64())))
		header.Set("Cache-Control", "no-cache, private")
		header.Set("Content-Type", "application/json")
		header.Set("X-Kubernetes-Pf-Flowschema-Uid", "0d9c6b1e-52f7-4a83-9e40-7b1c8d2f6a35")
		header.Set("X-Kubernetes-Pf-Prioritylevel-Uid", "e7a4f290-1c6d-4b5e-8f37-2a90c4d1b6e8")
		next.ServeHTTP(w, r)
	}
}

// update answers with what it got, so a body that came short fails the run.
func update(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Write(body)
}

func (o *origin) collection(kind listKind) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		if query.Get("watch") == "true" {
			o.watch(w, r)
			return
		}
		count, _ := strconv.Atoi(query.Get("limit"))
		kind.write(w, o.items(), count)
	}
}

func (o *origin) watch(w http.ResponseWriter, r *http.Request) {
	// The watch joins the broadcasts before its headers go out, so that a client that has the headers misses no event.
	next := o.next.Load()
	// Over HTTP/2, nginx 1.22 holds the headers back until there is some body. So every watch begins with an event.
	w.Write(o.firstEvent)
	for {
		w.(http.Flusher).Flush()
		select {
		case <-next.sent:
			w.Write(next.event)
			next = next.next
		case <-r.Context().Done():
			return
		}
	}
}

func (o *origin) broadcast(http.ResponseWriter, *http.Request) {
	current := o.next.Load()
	current.event = event(current.number + 1)
	current.next = &broadcast{number: current.number + 1, sent: make(chan struct{})}
	o.next.Store(current.next)
	close(current.sent)
}

// review answers a SelfSubjectReview, which the gate sends to identify a caller before it refuses them a closed cluster.
func review(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusCreated)
	io.WriteString(w, `{"kind":"SelfSubjectReview","apiVersion":"authentication.k8s.io/v1","metadata":{},"status":{"userInfo":`+
		`{"username":"system:serviceaccount:default:controller","groups":["system:serviceaccounts","system:authenticated"]}}}`)
}
