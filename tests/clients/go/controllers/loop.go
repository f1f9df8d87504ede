package controllers

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	watchTimeout = 5 * time.Minute
	// How long after its timeout the server may take to end a watch.
	watchGrace = time.Second
	// A watch that ends sooner counts as a failure, even with events: they may be the same ones each time.
	shortWatch = time.Second
)

var errShortWatch = errors.New("the watch ended at once")

// loop is a hand-written list and watch of ConfigMaps. With no flaw set, it is correct.
type loop struct {
	env
	timeout time.Duration
	// After an error from handle, it gets the same object again.
	handle func(context.Context, *corev1.ConfigMap) error

	skipsPause, leaksWatch, exitsOnGone, quitsOnFailedRelist, trustsSilence bool
}

func newLoop(e env) *loop {
	return &loop{env: e, timeout: watchTimeout, handle: func(context.Context, *corev1.ConfigMap) error { return nil }}
}

func (l *loop) run() error {
	go l.listAndWatch()
	return idle()
}

func (l *loop) listAndWatch() {
	version, hasListed := "", false
	for {
		var err error
		if version == "" {
			version, err = l.list()
			if err != nil && hasListed && l.quitsOnFailedRelist {
				// Flaw: the goroutine ends, and nothing notices or restarts it.
				log.Print("giving up: ", err)
				return
			}
		}
		if err == nil {
			hasListed = true
			version, err = l.watch(version)
		}
		if isGone(err) || isTooLarge(err) {
			version = ""
		}
		if l.skipsPause {
			// Flaw: a server that fails fast is asked again just as fast.
			continue
		}
		if err != nil {
			l.backoff.pause(err)
		}
	}
}

func (l *loop) list() (version string, err error) {
	err = attempt(func(ctx context.Context) error {
		list, err := l.configMaps.List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for i := range list.Items {
			if err := l.handle(ctx, &list.Items[i]); err != nil {
				return err
			}
		}
		version = list.ResourceVersion
		log.Printf("listed %d ConfigMaps at version %s", len(list.Items), version)
		return nil
	})
	return version, err
}

// watch follows one watch to its end, and returns the version to resume from.
func (l *loop) watch(version string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), l.timeout+watchGrace)
	if l.trustsSilence {
		// Flaw: only the server enforces timeoutSeconds, so a stalled stream never ends.
		ctx = context.Background()
	}
	watcher, err := l.configMaps.Watch(ctx, metav1.ListOptions{
		ResourceVersion:     version,
		AllowWatchBookmarks: true,
		TimeoutSeconds:      new(int64(l.timeout.Seconds())),
	})
	if err != nil {
		cancel()
		if isGone(err) && l.exitsOnGone {
			// Flaw: it expects a 410 only as an event, and takes the HTTP status for fatal.
			log.Fatal(err)
		}
		return version, err
	}
	stop := func() {
		watcher.Stop()
		cancel()
	}
	defer func() { stop() }()

	started := time.Now()
	for event := range watcher.ResultChan() {
		if event.Type == watch.Error {
			if l.leaksWatch {
				// Flaw: it counts on the server to close the stream after an error.
				stop = func() {}
			}
			err = apierrors.FromObject(event.Object)
			break
		}
		if err = l.deliver(event); err != nil {
			break
		}
		version = event.Object.(*corev1.ConfigMap).ResourceVersion
	}
	if time.Since(started) >= shortWatch {
		l.backoff.reset()
	} else if err == nil {
		err = errShortWatch
	}
	return version, err
}

func (l *loop) deliver(event watch.Event) error {
	configMap, ok := event.Object.(*corev1.ConfigMap)
	if !ok {
		return fmt.Errorf("a %s event holds a %T", event.Type, event.Object)
	}
	if event.Type != watch.Added && event.Type != watch.Modified {
		return nil
	}
	return attempt(func(ctx context.Context) error { return l.handle(ctx, configMap) })
}
