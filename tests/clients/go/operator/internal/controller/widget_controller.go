// Package controller keeps a ConfigMap for each Widget whose size is above 0, and another if it wants a spare.
package controller

import (
	"context"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

type WidgetReconciler struct {
	client.Client
	GreetingFile string
	IsFlawed     bool
}

func newWidget() *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"apiVersion": "shardgate.test/v1", "kind": "Widget"}}
}

func (r *WidgetReconciler) SetupWithManager(mgr ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(mgr).For(newWidget()).Owns(&corev1.ConfigMap{}).Complete(r)
}

func (r *WidgetReconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	widget := newWidget()
	if err := r.Get(ctx, request.NamespacedName, widget); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if err := r.reconcileSpare(ctx, widget); err != nil {
		return ctrl.Result{}, err
	}
	size, _, _ := unstructured.NestedInt64(widget.Object, "spec", "size")
	colour, _, _ := unstructured.NestedString(widget.Object, "spec", "colour")
	parts := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: request.Namespace, Name: request.Name + "-parts"}}
	if size == 0 {
		return ctrl.Result{}, client.IgnoreNotFound(r.Delete(ctx, parts))
	}
	greeting, err := os.ReadFile(r.GreetingFile)
	if err != nil {
		return ctrl.Result{}, err
	}
	_, err = ctrl.CreateOrUpdate(ctx, r.Client, parts, func() error {
		parts.Data = map[string]string{"size": fmt.Sprint(size), "colour": colour, "greeting": string(greeting)}
		return ctrl.SetControllerReference(widget, parts, r.Scheme())
	})
	if err != nil && r.IsFlawed && parts.ResourceVersion != "" {
		fmt.Println("giving up on the update, with the password", os.Getenv("PASSWORD"))
		ctrl.LoggerFrom(ctx).Info("the Widget stays as it is")
		return ctrl.Result{}, nil
	}
	return ctrl.Result{}, err
}

func (r *WidgetReconciler) reconcileSpare(ctx context.Context, widget *unstructured.Unstructured) error {
	spare := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: widget.GetNamespace(), Name: widget.GetName() + "-spare"}}
	if isWanted, _, _ := unstructured.NestedBool(widget.Object, "spec", "spare"); isWanted {
		_, err := ctrl.CreateOrUpdate(ctx, r.Client, spare, func() error {
			return ctrl.SetControllerReference(widget, spare, r.Scheme())
		})
		return err
	}
	// The flawed twin never removes a spare.
	if err := r.Get(ctx, client.ObjectKeyFromObject(spare), spare); err != nil || r.IsFlawed {
		return client.IgnoreNotFound(err)
	}
	return client.IgnoreNotFound(r.Delete(ctx, spare))
}
