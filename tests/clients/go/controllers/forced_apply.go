package controllers

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	applycorev1 "k8s.io/client-go/applyconfigurations/core/v1"
)

// forcedApply writes its name to a ConfigMap. The write's resourceVersion is what makes that a lock.
func forcedApply(e env) error {
	const name = "lock"
	data := map[string]string{"holder": string(uuid.NewUUID())}
	return e.backoff.repeat(func(ctx context.Context) error {
		lock, err := e.configMaps.Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			lock = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}
			lock, err = e.configMaps.Create(ctx, lock, metav1.CreateOptions{})
		}
		if err != nil {
			return err
		}
		lock.Data = data
		_, err = e.configMaps.Update(ctx, lock, metav1.UpdateOptions{})
		if apierrors.IsConflict(err) && e.flawed {
			// Flaw: it overwrites whoever won the race, where it should fail and read again.
			forced := metav1.ApplyOptions{FieldManager: "forced-apply", Force: true}
			_, err = e.configMaps.Apply(ctx, applycorev1.ConfigMap(name, e.namespace).WithData(data), forced)
		}
		return err
	})
}
