// Runs h2load, and checks that every request got its answer in full.

package main

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

type load struct {
	path                 string
	body                 string // a file to PUT; without one, requests are GETs
	status               int    // 200 if not set
	size                 int    // of each body
	connections, streams int
	http1                bool
	under                []string // a command that runs h2load
}

// cost is the server's CPU time for each request, in microseconds.
func (l load) cost(s *server, requests int) (float64, error) {
	requests = max(requests, l.connections)
	return s.microsEach(requests, func() error { return l.run(s, requests) })
}

func (l load) run(s *server, requests int) error {
	requests = max(requests, l.connections)
	args := []string{
		"h2load", "--tls13-ciphers", cipher, "--connection-inactivity-timeout", "30",
		"-n", strconv.Itoa(requests), "-c", strconv.Itoa(l.connections), "-m", strconv.Itoa(l.streams),
	}
	protocol := "h2"
	if l.http1 {
		args, protocol = append(args, "--h1"), "http/1.1"
	}
	if l.body != "" {
		args = append(args, "-d", l.body, "-H", ":method: PUT", "-H", "content-type: application/json")
	}
	for _, header := range s.headers {
		args = append(args, "-H", header[0]+": "+header[1])
	}
	out, err := command(s.rig.ctx, slices.Concat(l.under, args, []string{s.url(l.path)})...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("h2load: %w\n%s", err, out)
	}
	// h2load exits 0 even if requests fail, so its summary has to be checked.
	statuses := fmt.Sprintf(" %d %dxx", requests, cmp.Or(l.status, http.StatusOK)/100)
	if l.http1 {
		// h2load does not count a status line that has no reason phrase, and HAProxy sends such lines. So this only
		// rules out other statuses. The total size of the bodies still shows that every answer came.
		statuses = " 0 3xx, 0 4xx, 0 5xx"
	}
	for _, want := range []string{
		"Application protocol: " + protocol,
		fmt.Sprintf(" %d done,", requests),
		" 0 errored, 0 timeout",
		statuses,
		fmt.Sprintf("(%d) data", requests*l.size),
	} {
		if !strings.Contains(string(out), want) {
			return fmt.Errorf("requests for %s failed or came short: h2load does not report %q in\n%s", l.path, want, out)
		}
	}
	return nil
}
