package controllers

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// silentWatch answers a touch of the ConfigMap `probe`, so that a test can tell whether it still hears.
func silentWatch(e env) error {
	l := newLoop(e)
	l.trustsSilence = e.flawed
	l.timeout = 3 * time.Second
	l.handle = func(ctx context.Context, configMap *corev1.ConfigMap) error {
		annotations := configMap.Annotations
		if configMap.Name != "probe" || annotations["touched"] != "yes" || annotations["seen"] == "yes" {
			return nil
		}
		patch := []byte(`{"metadata":{"annotations":{"seen":"yes"}}}`)
		_, err := e.configMaps.Patch(ctx, configMap.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return err
	}
	return l.run()
}
