// Command train sends a gate the traffic from which scripts/release takes its profile. The benchmark measures other
// loads, so that its figures do not flatter the guided build. It runs on Linux and macOS.
//
// Usage: train GATE
package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const config = `version: 1
listen: {address: "127.0.0.1:0", certFile: tls.crt, keyFile: tls.key}
admin: {address: "127.0.0.1:0"}
shards: [{name: a, kind: %s, url: %q, caFile: tls.crt}]
`

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: train GATE")
	}
	shard := httptest.NewUnstartedServer(http.HandlerFunc(answer))
	shard.EnableHTTP2 = true
	shard.StartTLS()
	for kind, prefix := range map[string]string{"kubernetes": "", "kcp": "/clusters/2k3vbq7n0x1mdp5e"} {
		if err := train(os.Args[1], shard, kind, prefix); err != nil {
			log.Fatalf("train: %v", err)
		}
	}
}

// train runs one gate before the shard, and stops it gently, so that it writes its profile.
func train(binary string, shard *httptest.Server, kind, prefix string) error {
	dir, err := os.MkdirTemp("", "shardgate-train-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	key, err := x509.MarshalPKCS8PrivateKey(shard.TLS.Certificates[0].PrivateKey)
	if err != nil {
		return err
	}
	for name, content := range map[string][]byte{
		"tls.crt":   pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: shard.Certificate().Raw}),
		"tls.key":   pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
		"gate.yaml": fmt.Appendf(nil, config, kind, shard.URL),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	gate := exec.CommandContext(ctx, binary, "serve", "--log-format=json", "--config", filepath.Join(dir, "gate.yaml"))
	output, err := gate.StderrPipe()
	if err != nil {
		return err
	}
	if err := gate.Start(); err != nil {
		return err
	}
	url, err := urlOf(output)
	if err == nil {
		err = load(shard.Client().Transport.(*http.Transport), url+prefix)
	}
	return errors.Join(err, gate.Process.Signal(syscall.SIGTERM), gate.Wait())
}

// urlOf reads the gate's log until it serves.
func urlOf(output io.Reader) (string, error) {
	var last string
	for lines := bufio.NewScanner(output); lines.Scan(); last = lines.Text() {
		var entry struct{ Message, URL string }
		if json.Unmarshal(lines.Bytes(), &entry) == nil && entry.Message == "serving" {
			go io.Copy(io.Discard, output)
			return entry.URL, nil
		}
	}
	return "", fmt.Errorf("the gate has ended: %s", last)
}

// load sends a control plane's mix of requests over both protocols, from one caller and then from many.
func load(trusting *http.Transport, url string) error {
	var failures []error
	for _, isHTTP2 := range []bool{true, false} {
		for _, callers := range []int{1, 24} {
			results := make([]error, callers)
			var running sync.WaitGroup
			var client *http.Client
			for number := range callers {
				if number%6 == 0 {
					client = newClient(trusting, isHTTP2)
					defer client.CloseIdleConnections()
				}
				own := client
				running.Go(func() { results[number] = call(own, url, number) })
			}
			running.Wait()
			failures = append(failures, results...)
		}
	}
	return errors.Join(failures...)
}

func newClient(trusting *http.Transport, isHTTP2 bool) *http.Client {
	transport := &http.Transport{TLSClientConfig: trusting.TLSClientConfig.Clone(), MaxIdleConnsPerHost: 25}
	transport.TLSClientConfig.NextProtos = nil
	transport.ForceAttemptHTTP2 = isHTTP2
	return &http.Client{Transport: transport}
}

func call(client *http.Client, url string, caller int) error {
	random := rand.New(rand.NewPCG(uint64(caller), 0))
	token := fmt.Sprintf("Bearer %s%d", strings.Repeat("eyJhbGciOi", 60+caller), caller)
	for range 1500 {
		namespace := fmt.Sprintf("/namespaces/team-%d", random.IntN(9))
		method, path, body := http.MethodGet, "/api/v1"+namespace+"/pods", []byte(nil)
		switch draw := random.IntN(100); {
		case draw < 50:
			path += fmt.Sprintf("/web-%d", draw)
		case draw < 75:
			method, body = http.MethodPut, filler(500)
			path = "/apis/coordination.k8s.io/v1" + namespace + "/leases/leader?timeout=5s"
		case draw < 93:
			method, path, body = http.MethodPatch, path+"/web-0/status", filler(100+random.IntN(6000))
		case draw < 97:
			path += "?labelSelector=app%3Dweb&limit=500&resourceVersion=0"
		default:
			path += "?allowWatchBookmarks=true&resourceVersion=81723&timeoutSeconds=400&watch=true"
		}
		request, err := http.NewRequest(method, url+path, bytes.NewReader(body))
		if err != nil {
			return err
		}
		request.Header.Set("Authorization", token)
		request.Header.Set("Accept", "application/json, */*")
		request.Header.Set("User-Agent", "manager/v1.4.2 (linux/amd64) kubernetes/$Format")
		if body != nil {
			request.Header.Set("Content-Type", "application/json")
		}
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, response.Body)
		if err = errors.Join(err, response.Body.Close()); err != nil || response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s %s: %s, %v", method, path, response.Status, err)
		}
	}
	return nil
}

var letters = bytes.Repeat([]byte("x"), 1<<20)

func filler(size int) []byte {
	return fmt.Appendf(nil, `{"metadata":{"name":"web-0","resourceVersion":"81724"},"data":"%s"}`, letters[:size])
}

// answer plays the shard.
func answer(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Audit-Id", r.Header.Get("Audit-Id"))
	w.Header().Set("Cache-Control", "no-cache, private")
	switch query := r.URL.Query(); {
	case r.Header.Get("Authorization") == "":
		http.NotFound(w, r)
	case query.Has("watch"):
		for range 60 {
			fmt.Fprintf(w, `{"type":"MODIFIED","object":%s}`+"\n", filler(300+rand.IntN(3000)))
			w.(http.Flusher).Flush()
			time.Sleep(200 * time.Microsecond)
		}
	case query.Has("limit"):
		w.Write(filler(rand.IntN(len(letters))))
	case r.Method == http.MethodGet:
		w.Write(filler(300 + rand.IntN(5000)))
	default:
		body, _ := io.ReadAll(r.Body)
		w.Write(body)
	}
}
