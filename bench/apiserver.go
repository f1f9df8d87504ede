// A real kube-apiserver on its own etcd, from the folder that KUBEBUILDER_ASSETS names.

package main

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

// startAPIServer returns a server that takes the token of tokenHeaders for an admin's, and the URL of its etcd.
func (r *rig) startAPIServer() (apiServer *server, etcd string, err error) {
	dir, err := os.MkdirTemp(r.dir, "apiserver")
	if err != nil {
		return nil, "", err
	}
	addresses, err := freeAddresses(3)
	if err != nil {
		return nil, "", err
	}
	tokens := filepath.Join(dir, "tokens.csv")
	if err := os.WriteFile(tokens, []byte(serviceAccountToken()+",controller,1,system:masters\n"), 0o600); err != nil {
		return nil, "", err
	}
	etcd = "http://" + addresses[1]
	if _, err := r.start("etcd", asset("etcd"), "--data-dir", filepath.Join(dir, "etcd"), "--unsafe-no-fsync", "--log-level=error",
		"--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", "http://"+addresses[2]); err != nil {
		return nil, "", err
	}
	host, port, _ := net.SplitHostPort(addresses[0]) // freeAddresses gives only such
	r.readyPath = "/readyz"
	apiServer, err = r.serve("kube-apiserver", addresses[0], asset("kube-apiserver"), "--etcd-servers", etcd,
		"--bind-address", host, "--secure-port", port, "--advertise-address", host, "--endpoint-reconciler-type=none",
		"--cert-dir", dir, "--tls-cert-file=server.crt", "--tls-private-key-file=server.key",
		"--token-auth-file", tokens, "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24",
		"--service-account-issuer=https://localhost", "--service-account-key-file=server.crt", "--service-account-signing-key-file=server.key")
	return apiServer, etcd, err
}

func asset(program string) string { return filepath.Join(os.Getenv("KUBEBUILDER_ASSETS"), program) }

// write sends an object, and discards the answer.
func (s *server) write(via http.RoundTripper, method, path, body string, want int) error {
	answer, err := ask(s.rig.ctx, via, s.headers, method, s.url(path), body, want)
	if err != nil {
		return err
	}
	return discard(answer)
}

// configMap is about 2 KB. Each number gives other data, so that no write of it is a no-op.
func configMap(name string, number int) string {
	return fmt.Sprintf(`{"metadata":{"name":%q},"data":{"number":"%d","notes":%q}}`, name, number, strings.Repeat("x", 1500))
}
