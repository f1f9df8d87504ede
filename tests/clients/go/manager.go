// A controller-runtime manager with leader election. It returns an error when it loses its Lease.

package main

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

func runManager(namespace string) error {
	ctrl.SetLogger(klog.Background())
	config, err := ctrl.GetConfig()
	if err != nil {
		return err
	}
	mgr, err := ctrl.NewManager(config, ctrl.Options{
		Cache:                   cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
		LeaderElection:          true,
		LeaderElectionID:        "matrix",
		LeaderElectionNamespace: namespace,
		Metrics:                 metrics.Options{BindAddress: "0"},
	})
	if err != nil {
		return err
	}
	reconciler := reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		return ctrl.Result{}, client.IgnoreNotFound(mgr.GetClient().Get(ctx, request.NamespacedName, &corev1.ConfigMap{}))
	})
	if err := ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).Complete(reconciler); err != nil {
		return err
	}
	// Like the controller, this starts only once the manager is elected.
	reporter := manager.RunnableFunc(func(ctx context.Context) error {
		fmt.Println(`{"leader":true}`)
		return report(ctx, func() ([]corev1.ConfigMap, error) {
			var list corev1.ConfigMapList
			err := mgr.GetCache().List(ctx, &list)
			return list.Items, err
		})
	})
	if err := mgr.Add(reporter); err != nil {
		return err
	}
	return mgr.Start(ctrl.SetupSignalHandler())
}
