package controllers

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// impatient polls the ConfigMaps, and makes its own retries.
func impatient(e env) error {
	list := func(ctx context.Context) error {
		_, err := e.listOnce(ctx, metav1.ListOptions{})
		return err
	}
	for {
		switch err := attempt(list); {
		case apierrors.IsTooManyRequests(err) && e.flawed:
			// Flaw: it picks its own delay, whatever Retry-After says.
			time.Sleep(250 * time.Millisecond)
		case err != nil:
			e.backoff.pause(err)
		default:
			e.backoff.reset()
			time.Sleep(period)
		}
	}
}
