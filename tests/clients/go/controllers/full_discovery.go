package controllers

import (
	"context"
	"log"

	"k8s.io/client-go/discovery"
)

// fullDiscovery discovers every API group before it watches ConfigMaps.
func fullDiscovery(e env) error {
	client, err := discovery.NewDiscoveryClientForConfig(e.config)
	if err != nil {
		return err
	}
	// So that each group version has a request of its own, which can fail alone.
	client.UseLegacyDiscovery = true
	for {
		_, _, err := client.ServerGroupsAndResources()
		// Flaw: it insists on every group, though it needs none of those that failed.
		if err == nil || discovery.IsGroupDiscoveryFailedError(err) && !e.flawed {
			break
		}
		e.backoff.pauseFor(period, err)
	}
	log.Print("discovery is done")
	e.newInformer().RunWithContext(context.Background())
	return nil
}
