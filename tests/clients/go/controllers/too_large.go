package controllers

import (
	"context"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// tooLarge lists again after every watch, at its last version so that its view never goes back in time.
func tooLarge(e env) error {
	l, version := newLoop(e), ""
	for {
		err := attempt(func(ctx context.Context) error {
			options := metav1.ListOptions{ResourceVersion: version}
			if version != "" {
				options.ResourceVersionMatch = metav1.ResourceVersionMatchNotOlderThan
			}
			list, err := e.listOnce(ctx, options)
			if err == nil {
				version = list.ResourceVersion
			}
			return err
		})
		if err == nil {
			version, err = l.watch(version)
		}
		switch {
		case isTooLarge(err) && e.flawed:
			// Flaw: it waits for the server to reach a version that it may never reach.
		case isTooLarge(err) || isGone(err):
			version = ""
		}
		if code(err) == http.StatusGatewayTimeout {
			e.backoff.pauseFor(time.Second, err)
		} else if err != nil {
			e.backoff.pause(err)
		}
	}
}
