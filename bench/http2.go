// Just enough of HTTP/2 (RFC 9113) and HPACK (RFC 7541) for the lean client to repeat one GET and check its answers.

package main

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"
)

const (
	clientPreface   = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
	frameHeaderSize = 9
	// connectionWindow is how many bytes of bodies a server may send before the client allows more.
	connectionWindow = 1 << 24

	frameData         = 0
	frameHeaders      = 1
	frameReset        = 3
	frameSettings     = 4
	framePing         = 6
	frameGoAway       = 7
	frameWindowUpdate = 8

	flagAck        = 0x1
	flagEndStream  = 0x1
	flagEndHeaders = 0x4
	flagPadded     = 0x8
	flagPriority   = 0x20

	hpackIndexed    = 0x80 // a header that is in a table, by its index
	hpackAddToTable = 0x40 // a header in full, which the receiver adds to its dynamic table
	hpackStatus200  = hpackIndexed | 8
	hpackStaticSize = 61 // the dynamic table's indexes follow, with the newest header first
)

type h2Connection struct {
	socket         *polledSocket
	tls            *tls.Conn
	headers        []byte // the HPACK block of the next request
	indexedHeaders []byte // the block of every request but the first
	nextStream     uint32
	streams        map[uint32]h2Stream
	input, output  []byte
	windowUsed     int
}

// An h2Stream is a request that waits for the end of its answer.
type h2Stream struct {
	request   int
	hasStatus bool
	bodySize  int
}

func dialH2(address, path string, headers [][2]string, config *tls.Config) (*h2Connection, error) {
	tcp, err := net.DialTimeout("tcp", address, answerTimeout)
	if err != nil {
		return nil, err
	}
	c := &h2Connection{
		socket: &polledSocket{Conn: tcp}, nextStream: 1, streams: map[uint32]h2Stream{}, input: make([]byte, 0, 64<<10),
	}
	c.tls = tls.Client(c.socket, config)
	if err := errors.Join(tcp.SetDeadline(time.Now().Add(answerTimeout)), c.tls.Handshake()); err != nil {
		return nil, err
	}
	if protocol := c.tls.ConnectionState().NegotiatedProtocol; protocol != "h2" {
		return nil, fmt.Errorf("%s chose %q instead of HTTP/2", address, protocol)
	}
	c.headers, c.indexedHeaders = encodeGet(address, path, headers)
	c.output = []byte(clientPreface)
	c.queueFrame(frameSettings, 0, 0, nil)
	c.queueWindowUpdate(connectionWindow)
	return c, errors.Join(c.flush(), c.socket.startPolling())
}

// encodeGet returns the HPACK blocks of a connection's first GET and of its later ones. As client-go does, the first
// puts the headers into the server's table, token included, and the later ones refer to them.
func encodeGet(address, path string, requestHeaders [][2]string) (first, later []byte) {
	const methodGet, schemeHTTPS = hpackIndexed | 2, hpackIndexed | 7
	first, later = []byte{methodGet, schemeHTTPS}, []byte{methodGet, schemeHTTPS}
	headers := slices.Concat([][2]string{{":authority", address}, {":path", path}}, requestHeaders)
	for i, header := range headers {
		first = appendHPACKString(appendHPACKString(append(first, hpackAddToTable), header[0]), header[1])
		later = append(later, hpackIndexed|byte(hpackStaticSize+len(headers)-i))
	}
	return first, later
}

func appendHPACKString(block []byte, text string) []byte {
	const longLength = 127 // from here on, the rest of the length follows as a varint
	block = append(block, byte(min(len(text), longLength)))
	if len(text) >= longLength {
		block = binary.AppendUvarint(block, uint64(len(text)-longLength))
	}
	return append(block, text...)
}

// queueGet adds a request for flush to send. readAnswers reports the end of its answer under the same number.
func (c *h2Connection) queueGet(request int) {
	c.queueFrame(frameHeaders, flagEndHeaders|flagEndStream, c.nextStream, c.headers)
	c.streams[c.nextStream] = h2Stream{request: request}
	c.headers, c.nextStream = c.indexedHeaders, c.nextStream+2
}

func (c *h2Connection) queueWindowUpdate(size int) {
	c.queueFrame(frameWindowUpdate, 0, 0, binary.BigEndian.AppendUint32(nil, uint32(size)))
}

func (c *h2Connection) queueFrame(kind, flags byte, stream uint32, payload []byte) {
	c.output = binary.BigEndian.AppendUint32(c.output, uint32(len(payload))<<8|uint32(kind))
	c.output = binary.BigEndian.AppendUint32(append(c.output, flags), stream)
	c.output = append(c.output, payload...)
}

func (c *h2Connection) flush() error {
	if len(c.output) == 0 {
		return nil
	}
	_, err := c.tls.Write(c.output)
	c.output = c.output[:0]
	return err
}

// readAnswers handles all that has arrived, and calls answered for each request whose answer is now whole.
func (c *h2Connection) readAnswers(answered func(request int)) error {
	if err := c.socket.receive(); err != nil {
		return err
	}
	for {
		count, readErr := c.tls.Read(c.input[len(c.input):cap(c.input)])
		rest := c.input[:len(c.input)+count]
		for len(rest) >= frameHeaderSize {
			end := frameHeaderSize + int(binary.BigEndian.Uint32(rest)>>8)
			if end > cap(c.input) {
				return fmt.Errorf("a frame of %d bytes is too long", end)
			}
			if end > len(rest) {
				break
			}
			if err := c.handleFrame(rest[3], rest[4], binary.BigEndian.Uint32(rest[5:]), rest[frameHeaderSize:end], answered); err != nil {
				return err
			}
			rest = rest[end:]
		}
		c.input = append(c.input[:0], rest...)
		if errors.Is(readErr, errDrained) {
			return nil
		}
		if readErr != nil {
			return fmt.Errorf("reading answers: %w", readErr)
		}
	}
}

func (c *h2Connection) handleFrame(kind, flags byte, id uint32, payload []byte, answered func(request int)) error {
	switch kind {
	case frameHeaders, frameData:
		return c.handleAnswerFrame(kind, flags, id, payload, answered)
	case frameSettings:
		// The values are not read. A server with less than the usual header table or streams would fail the requests.
		if flags&flagAck == 0 {
			c.queueFrame(frameSettings, flagAck, 0, nil)
		}
	case framePing:
		if flags&flagAck == 0 {
			c.queueFrame(framePing, flagAck, 0, payload)
		}
	case frameReset:
		return fmt.Errorf("the server reset a request, with code %x", payload)
	case frameGoAway:
		return fmt.Errorf("the server closed the connection, with GOAWAY %q", payload)
	}
	return nil
}

func (c *h2Connection) handleAnswerFrame(kind, flags byte, id uint32, payload []byte, answered func(request int)) error {
	stream, isOpen := c.streams[id]
	switch {
	case !isOpen:
		return fmt.Errorf("an answer came on stream %d, which is not open", id)
	case flags&(flagPadded|flagPriority) != 0:
		return errors.New("an answer has padding or a priority, which this client cannot read")
	case kind == frameData:
		stream.bodySize += len(payload)
		if c.windowUsed += len(payload); c.windowUsed >= connectionWindow/2 {
			c.queueWindowUpdate(c.windowUsed)
			c.windowUsed = 0
		}
	// The status is the first header, and 200 is in HPACK's static table, so the rest need not be decoded.
	case len(payload) > 0 && payload[0] == hpackStatus200:
		stream.hasStatus = true
	default:
		return fmt.Errorf("an answer's status is not 200: its headers begin with %q", payload[:min(len(payload), 16)])
	}
	if flags&flagEndStream == 0 {
		c.streams[id] = stream
		return nil
	}
	if !stream.hasStatus || stream.bodySize != objectSize {
		return fmt.Errorf("a GET got %d bytes instead of a 200 with %d", stream.bodySize, objectSize)
	}
	delete(c.streams, id)
	answered(stream.request)
	return nil
}
