// Requests as client-go makes them.

package main

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
)

var (
	accept    = [][2]string{{"accept", "application/json, */*"}, {"accept-encoding", "gzip"}}
	userAgent = [][2]string{{"user-agent", "controller/v1.34.0 (linux/amd64) kubernetes/f28b4c9"}}

	tokenHeaders     = slices.Concat(accept, [][2]string{{"authorization", "Bearer " + serviceAccountToken()}}, userAgent)
	anonymousHeaders = slices.Concat(accept, userAgent)
	// frontHeaders are a service account's, as kcp's front-proxy passes them on.
	frontHeaders = slices.Concat(anonymousHeaders, [][2]string{
		{"x-forwarded-for", "10.244.1.17"},
		{"x-remote-user", "system:serviceaccount:default:controller"},
		{"x-remote-group", "system:serviceaccounts"},
		{"x-remote-group", "system:serviceaccounts:default"},
		{"x-remote-group", "system:authenticated"},
		{clusterExtra, cluster},
		{"x-remote-extra-authentication.kubernetes.io%2fcredential-id", "JTI=c41d7e92-3f6a-4b08-9d15-7e2a6c0b83f4"},
	})
)

const clusterExtra = "x-remote-extra-authentication.kcp.io%2fcluster-name"

// serviceAccountToken has the shape of a Pod's token and about 900 bytes. Its signature is random bytes.
func serviceAccountToken() string {
	const (
		header = `{"alg":"RS256","kid":"Zk3vQ8hXc1bN5mT7yR2wL9pD4sJ6gA0eUoIiKfHxVnM"}`
		claims = `{"aud":["https://kubernetes.default.svc"],"exp":1893456000,"iat":1861920000,` +
			`"iss":"https://kubernetes.default.svc","kubernetes.io":{"namespace":"default",` +
			`"serviceaccount":{"name":"controller","uid":"5b1f0c7e-8a34-4d29-b6f1-93c2e7a4d580"}},` +
			`"nbf":1861920000,"sub":"system:serviceaccount:default:controller","jti":"c41d7e92-3f6a-4b08"}`
	)
	signature := make([]byte, 256)
	_, _ = rand.NewChaCha8([32]byte{}).Read(signature) // never fails
	encode := base64.RawURLEncoding.EncodeToString
	return encode([]byte(header)) + "." + encode([]byte(claims)) + "." + encode(signature)
}

func (s *server) url(path string) string { return "https://" + s.address + path }

// ask returns an answer that has the wanted status, with its body unread.
func ask(ctx context.Context, via http.RoundTripper, headers [][2]string, method, url, body string, want int) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for _, header := range headers {
		request.Header.Add(header[0], header[1])
	}
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	return send(via, request, want)
}

func (s *server) open(via http.RoundTripper, method, path string, want int) (*http.Response, error) {
	return ask(s.rig.ctx, via, s.headers, method, s.url(path), "", want)
}

// call sends a request, checks the answer's status, and discards its body.
func (s *server) call(method, path string, want int) (*http.Response, error) {
	answer, err := s.open(s.rig.transport, method, path, want)
	if err != nil {
		return nil, err
	}
	return answer, discard(answer)
}

func send(via http.RoundTripper, request *http.Request, want int) (*http.Response, error) {
	answer, err := via.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w", request.Method, request.URL, err)
	}
	if answer.StatusCode != want {
		defer answer.Body.Close()
		body, _ := io.ReadAll(io.LimitReader(answer.Body, 300))
		return nil, fmt.Errorf("%s %s got %d instead of %d: %s", request.Method, request.URL, answer.StatusCode, want, body)
	}
	return answer, nil
}

func discard(answer *http.Response) error {
	defer answer.Body.Close()
	_, err := io.Copy(io.Discard, answer.Body)
	return err
}

// discardExactly also fails if the body has another size.
func discardExactly(answer *http.Response, want int) error {
	defer answer.Body.Close()
	size, err := io.Copy(io.Discard, answer.Body)
	if err == nil && size != int64(want) {
		err = fmt.Errorf("%s %s got %d bytes instead of %d", answer.Request.Method, answer.Request.URL, size, want)
	}
	return err
}
