// A stand-in for a kubelet, around the streaming servers that container runtimes use. It answers
// for any Pod, checks no caller and runs no real commands.
//
//   - exec knows `cat`, `fail CODE`, `bytes COUNT` and `wait`.
//   - attach is like `cat`.
//   - port-forward echoes, and answers a half-close with "bye".
//   - A log has one line, "first".
//
// It prints `serving` once it listens, and `released exec` or `released logs` when the client of a
// `wait` or of a followed log has gone.

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strconv"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	utilexec "k8s.io/utils/exec"
)

const (
	// Longer than any test, so that only a client's going releases a stream.
	idleTimeout     = time.Hour
	creationTimeout = remotecommand.DefaultStreamCreationTimeout
)

func runKubelet(address, certFile, keyFile string) error {
	if parsed, err := netip.ParseAddrPort(address); err != nil || !parsed.Addr().IsLoopback() {
		return fmt.Errorf("%q is not a loopback address with a port", address)
	}
	certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return err
	}
	listener, err := tls.Listen("tcp", address, &tls.Config{Certificates: []tls.Certificate{certificate}})
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/exec/{namespace}/{pod}/{container}", withOptions(serveExec))
	mux.HandleFunc("/attach/{namespace}/{pod}/{container}", withOptions(serveAttach))
	mux.HandleFunc("/portForward/{namespace}/{pod}", servePortForward)
	mux.HandleFunc("/containerLogs/{namespace}/{pod}/{container}", serveLogs)
	fmt.Println("serving")
	return http.Serve(listener, mux)
}

func withOptions(serve func(http.ResponseWriter, *http.Request, *remotecommand.Options)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		options, err := remotecommand.NewOptions(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		serve(w, r, options)
	}
}

func serveExec(w http.ResponseWriter, r *http.Request, options *remotecommand.Options) {
	remotecommand.ServeExec(w, r, fakeRuntime{}, r.PathValue("pod"), "", r.PathValue("container"),
		r.URL.Query()["command"], options, idleTimeout, creationTimeout, remotecommand.SupportedStreamingProtocols)
}

func serveAttach(w http.ResponseWriter, r *http.Request, options *remotecommand.Options) {
	remotecommand.ServeAttach(w, r, fakeRuntime{}, r.PathValue("pod"), "", r.PathValue("container"),
		options, idleTimeout, creationTimeout, remotecommand.SupportedStreamingProtocols)
}

func servePortForward(w http.ResponseWriter, r *http.Request) {
	options, err := portforward.NewV4Options(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	portforward.ServePortForward(w, r, fakeRuntime{}, r.PathValue("pod"), "",
		options, idleTimeout, creationTimeout, portforward.SupportedProtocols)
}

func serveLogs(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintln(w, "first")
	w.(http.Flusher).Flush()
	if r.FormValue("follow") == "true" {
		<-r.Context().Done()
		fmt.Println("released logs")
	}
}

// fakeRuntime's methods get nil for each stream that the client did not ask for.
type fakeRuntime struct{}

func (fakeRuntime) ExecInContainer(_ context.Context, _, _, _ string, command []string,
	stdin io.Reader, stdout, stderr io.WriteCloser, _ bool, _ <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	switch {
	case len(command) == 1 && command[0] == "cat":
		return cat(stdin, stdout)
	case len(command) == 1 && command[0] == "wait":
		return waitForClientToGo(stdout)
	case len(command) == 2 && command[0] == "fail":
		code, err := strconv.ParseUint(command[1], 10, 8)
		if err != nil {
			return err
		}
		fmt.Fprint(orDiscard(stderr), "failing")
		return utilexec.CodeExitError{Err: errors.New("failing"), Code: int(code)}
	case len(command) == 2 && command[0] == "bytes":
		count, err := strconv.ParseUint(command[1], 10, 63)
		if err != nil {
			return err
		}
		_, err = io.CopyN(orDiscard(stdout), &alphabet{}, int64(count))
		return err
	}
	return fmt.Errorf("unknown command %q", command)
}

func (fakeRuntime) AttachContainer(_ context.Context, _, _, _ string,
	stdin io.Reader, stdout, _ io.WriteCloser, _ bool, _ <-chan remotecommand.TerminalSize,
) error {
	return cat(stdin, stdout)
}

func (fakeRuntime) PortForward(_ context.Context, _, _ string, _ int32, stream io.ReadWriteCloser) error {
	if _, err := io.Copy(stream, stream); err != nil {
		return err
	}
	_, err := fmt.Fprintln(stream, "bye")
	return err
}

func cat(stdin io.Reader, stdout io.Writer) error {
	if stdin == nil {
		return nil
	}
	_, err := io.Copy(orDiscard(stdout), stdin)
	return err
}

// A hijacked request's context outlives its client, so this reads from stdout's stream instead.
// Clients send nothing there, and the read ends when the stream or the connection does.
func waitForClientToGo(stdout io.Writer) error {
	stream, ok := stdout.(httpstream.Stream)
	if !ok {
		return errors.New("wait needs stdout, and SPDY from the API server")
	}
	fmt.Fprintln(stream, "waiting")
	_, err := io.Copy(io.Discard, stream)
	fmt.Println("released exec")
	return err
}

func orDiscard(stream io.Writer) io.Writer {
	if stream == nil {
		return io.Discard
	}
	return stream
}

// alphabet reads as a to z, over and over.
type alphabet struct{ next byte }

func (a *alphabet) Read(buffer []byte) (int, error) {
	for i := range buffer {
		buffer[i] = 'a' + a.next
		a.next = (a.next + 1) % 26
	}
	return len(buffer), nil
}
