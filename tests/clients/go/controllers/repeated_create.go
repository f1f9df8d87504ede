package controllers

import (
	"context"
	"log"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// repeatedCreate makes sure that one ConfigMap exists.
func repeatedCreate(e env) error {
	meta := metav1.ObjectMeta{Name: "once"}
	if e.flawed {
		// Flaw: after a lost answer, the server cannot tell the retry from a wish for a second object.
		meta = metav1.ObjectMeta{GenerateName: "once-"}
	}
	e.backoff.retry(func(ctx context.Context) error {
		_, err := e.configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: meta}, metav1.CreateOptions{})
		// A clash of generated names is with some other object.
		if apierrors.IsAlreadyExists(err) && meta.Name != "" {
			return nil
		}
		return err
	})
	log.Print("the ConfigMap exists")
	return idle()
}
