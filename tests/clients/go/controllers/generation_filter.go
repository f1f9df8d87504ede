package controllers

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// generationFilter copies each Widget's status.phase to a ConfigMap. Mended, it is an ordinary manager.
func generationFilter(e env) error {
	ctrl.SetLogger(klog.Background())
	mgr, err := ctrl.NewManager(e.config, ctrl.Options{
		Cache:                   cache.Options{DefaultNamespaces: map[string]cache.Config{e.namespace: {}}},
		LeaderElection:          true,
		LeaderElectionID:        "generation-filter",
		LeaderElectionNamespace: e.namespace,
		Metrics:                 metrics.Options{BindAddress: "0"},
	})
	if err != nil {
		return err
	}
	var options []builder.ForOption
	if e.flawed {
		// Flaw: a change of status leaves the generation as it is, so the new phase is never reconciled.
		options = append(options, builder.WithPredicates(predicate.GenerationChangedPredicate{}))
	}
	reconciler := reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		return ctrl.Result{}, copyPhase(ctx, mgr.GetClient(), request.NamespacedName)
	})
	// Without Owns, since a ConfigMap's event could reconcile the Widget by chance and hide the flaw.
	if err := ctrl.NewControllerManagedBy(mgr).For(newWidget(), options...).Complete(reconciler); err != nil {
		return err
	}
	return mgr.Start(ctrl.SetupSignalHandler())
}

func newWidget() *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"apiVersion": "example.com/v1", "kind": "Widget"}}
}

func copyPhase(ctx context.Context, c client.Client, key client.ObjectKey) error {
	widget := newWidget()
	if err := c.Get(ctx, key, widget); err != nil {
		return client.IgnoreNotFound(err)
	}
	phase, _, err := unstructured.NestedString(widget.Object, "status", "phase")
	if err != nil {
		return err
	}
	configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name + "-phase"}}
	_, err = ctrl.CreateOrUpdate(ctx, c, configMap, func() error {
		configMap.Data = map[string]string{"phase": phase}
		return nil
	})
	if err != nil || configMap.Labels["seen"] == "true" {
		return err
	}
	// A write of its own, so that faults on updates have one to hit from a fresh start.
	metav1.SetMetaDataLabel(&configMap.ObjectMeta, "seen", "true")
	return c.Update(ctx, configMap)
}
