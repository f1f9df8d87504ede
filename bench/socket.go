// Sockets that one thread polls by itself, for the lean client. Go's own poller wakes other threads and makes reads that
// find nothing, and the origin would lose that time, because it shares the client's core.

package main

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"
)

// A polledSocket is an ordinary connection until startPolling. From then on, Read returns only what receive has fetched.
type polledSocket struct {
	net.Conn
	fd       uintptr
	polled   bool
	buffer   [64 << 10]byte
	received bytes.Reader
}

// errDrained says that Read has returned all that was received. It is a timeout, because crypto/tls can go on after one.
var errDrained = os.ErrDeadlineExceeded

func (s *polledSocket) startPolling() error {
	raw, err := s.Conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { s.fd, s.polled = fd, true })
}

// receive fetches what has arrived. The caller must then Read until errDrained.
func (s *polledSocket) receive() error {
	count, _, errno := syscall.RawSyscall(syscall.SYS_READ, s.fd, uintptr(unsafe.Pointer(&s.buffer)), uintptr(len(s.buffer)))
	switch {
	case errno == syscall.EAGAIN:
		return nil
	case errno != 0:
		return fmt.Errorf("reading answers: %w", errno)
	case count == 0:
		return fmt.Errorf("reading answers: %w", io.ErrUnexpectedEOF)
	}
	s.received.Reset(s.buffer[:count])
	return nil
}

func (s *polledSocket) Read(into []byte) (int, error) {
	if !s.polled {
		return s.Conn.Read(into)
	}
	if s.received.Len() == 0 {
		return 0, errDrained
	}
	return s.received.Read(into)
}

// Write does not wait for room in the socket, because the client has only a few short requests under way on each.
func (s *polledSocket) Write(data []byte) (int, error) {
	if !s.polled {
		return s.Conn.Write(data)
	}
	count, _, errno := syscall.RawSyscall(syscall.SYS_WRITE, s.fd, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)))
	switch {
	case errno != 0:
		return 0, fmt.Errorf("sending requests: %w", errno)
	case int(count) < len(data):
		return int(count), fmt.Errorf("sending requests: %w", io.ErrShortWrite)
	}
	return len(data), nil
}

// pollEntry is Linux's struct pollfd.
type pollEntry struct {
	fd               int32
	wanted, occurred int16
}

func (s *polledSocket) pollEntry() pollEntry {
	const readable = 1 // POLLIN
	return pollEntry{fd: int32(s.fd), wanted: readable}
}

// poll waits until a socket has something to read, a signal comes, or the timeout passes. Unlike Go's timers, its
// timeout is not rounded to a millisecond.
func poll(entries []pollEntry, timeout time.Duration) error {
	limit := syscall.NsecToTimespec(int64(max(0, timeout)))
	_, _, errno := syscall.RawSyscall6(syscall.SYS_PPOLL,
		uintptr(unsafe.Pointer(&entries[0])), uintptr(len(entries)), uintptr(unsafe.Pointer(&limit)), 0, 0, 0)
	if errno != 0 && errno != syscall.EINTR {
		return fmt.Errorf("waiting for answers: %w", errno)
	}
	return nil
}
