// The start-up of a stock client-go controller, with each step reported on its own.

package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"time"

	coordinationinformers "k8s.io/client-go/informers/coordination/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

func runSync(ctx context.Context, namespace string, timeout time.Duration) error {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	var worked struct {
		Discovery  bool `json:"discovery"`
		ConfigMaps bool `json:"configmaps"`
		Leases     bool `json:"leases"`
	}

	// A timeout of its own, so that slow discovery does not count against the informers.
	discovering, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if _, _, err = client.DiscoveryClient.ServerGroupsAndResourcesWithContext(discovering); err != nil {
		log.Print("discovery: ", err)
	}
	worked.Discovery = err == nil

	syncing, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	configMaps := coreinformers.NewConfigMapInformer(client, namespace, 0, cache.Indexers{})
	leases := coordinationinformers.NewLeaseInformer(client, namespace, 0, cache.Indexers{})
	go configMaps.RunWithContext(ctx)
	go leases.RunWithContext(ctx)
	cache.WaitForCacheSync(syncing.Done(), configMaps.HasSynced, leases.HasSynced)
	worked.ConfigMaps, worked.Leases = configMaps.HasSynced(), leases.HasSynced()
	return json.NewEncoder(os.Stdout).Encode(worked)
}
