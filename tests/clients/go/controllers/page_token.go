package controllers

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// pageToken lists the ConfigMaps one to a page.
func pageToken(e env) error {
	return e.backoff.repeat(func(context.Context) error {
		options := metav1.ListOptions{Limit: 1}
		for {
			var page *corev1.ConfigMapList
			// A deadline for each page, since one for the whole list would end the flaw's retries.
			err := attempt(func(ctx context.Context) (err error) {
				page, err = e.configMaps.List(ctx, options)
				return err
			})
			if isGone(err) && e.flawed {
				// Flaw: an expired token never becomes valid again. Only starting over helps.
				time.Sleep(500 * time.Millisecond)
				continue
			}
			if err != nil || page.Continue == "" {
				return err
			}
			options.Continue = page.Continue
		}
	})
}
