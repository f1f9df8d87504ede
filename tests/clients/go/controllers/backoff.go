package controllers

import (
	"context"
	"log"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	firstPause = 500 * time.Millisecond
	lastPause  = 4 * time.Second
	// How often the controllers without a watch do their work.
	period = 2 * time.Second
	// So that a request that hangs cannot stop a controller for good.
	requestTimeout = 30 * time.Second
)

// backoff paces a controller after failures. No pause ends before the server's Retry-After.
type backoff struct {
	previous  time.Duration
	notBefore atomic.Pointer[time.Time]
}

func (b *backoff) reset() {
	b.previous = 0
}

func (b *backoff) pause(err error) {
	b.previous = min(max(2*b.previous, firstPause), lastPause)
	b.pauseFor(b.previous, err)
}

func (b *backoff) pauseFor(delay time.Duration, err error) {
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		delay = max(delay, time.Duration(seconds)*time.Second)
	}
	if notBefore := b.notBefore.Load(); notBefore != nil {
		delay = max(delay, time.Until(*notBefore))
	}
	log.Printf("pausing for %v: %v", delay.Round(time.Millisecond), err)
	time.Sleep(delay)
}

// noteRetryAfter reads the header itself, since client-go's errors lose it when the body is a Status
// that does not repeat it, and when a request is cancelled between retries.
func (b *backoff) noteRetryAfter(next http.RoundTripper) http.RoundTripper {
	return roundTripper(func(request *http.Request) (*http.Response, error) {
		response, err := next.RoundTrip(request)
		if err != nil {
			return nil, err
		}
		if seconds, err := strconv.Atoi(response.Header.Get("Retry-After")); err == nil {
			b.notBefore.Store(new(time.Now().Add(time.Duration(seconds) * time.Second)))
		}
		return response, nil
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) {
	return f(request)
}

// retry returns once work has succeeded.
func (b *backoff) retry(work func(context.Context) error) {
	for err := attempt(work); err != nil; err = attempt(work) {
		b.pause(err)
	}
	b.reset()
}

// repeat never returns.
func (b *backoff) repeat(work func(context.Context) error) error {
	for {
		b.retry(work)
		time.Sleep(period)
	}
}

func attempt(work func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	return work(ctx)
}
