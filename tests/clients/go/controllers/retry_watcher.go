package controllers

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
)

// retryWatcher lists, follows a RetryWatcher until that ends, and lists again.
func retryWatcher(e env) error {
	l := newLoop(e)
	for {
		version, err := l.list()
		if err == nil {
			err = followRetryWatcher(e, version)
		}
		if err != nil {
			e.backoff.pause(err)
		}
	}
}

func followRetryWatcher(e env, version string) error {
	// RetryWatcher sets no deadline, so it would trust a stalled stream for ever.
	ctx, cancel := context.WithTimeout(context.Background(), watchTimeout)
	defer cancel()
	open := func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
		watcher, err := e.configMaps.Watch(ctx, options)
		switch {
		case isGone(err) && e.flawed:
			// Flaw: RetryWatcher ends only on a 410 event. On this error it repeats its version for ever.
			return nil, err
		case isGone(err) || isTooLarge(err):
			expired := watch.NewRaceFreeFake()
			expired.Action(watch.Error, expiredStatus(err))
			return expired, nil
		case err != nil:
			// RetryWatcher's own pause does not grow, and ignores Retry-After.
			e.backoff.pause(err)
			return nil, err
		}
		return watch.Filter(watcher, expireTooLarge), nil
	}
	watcher, err := watchtools.NewRetryWatcherWithContext(ctx, version, &cache.ListWatch{WatchFuncWithContext: open})
	if err != nil {
		return err
	}
	started := time.Now()
	// To the channel's close, after which open no longer uses the backoff.
	for event := range watcher.ResultChan() {
		if event.Type == watch.Error {
			err = apierrors.FromObject(event.Object)
		}
	}
	// Not shortWatch, which RetryWatcher's own pauses would outlast.
	if time.Since(started) > lastPause {
		e.backoff.reset()
	}
	return err
}

// expireTooLarge is needed since RetryWatcher would repeat a version that is too large as well.
func expireTooLarge(event watch.Event) (watch.Event, bool) {
	if event.Type == watch.Error {
		if err := apierrors.FromObject(event.Object); isTooLarge(err) {
			event.Object = expiredStatus(err)
		}
	}
	return event, true
}

func expiredStatus(err error) *metav1.Status {
	return &apierrors.NewResourceExpired(err.Error()).ErrStatus
}
