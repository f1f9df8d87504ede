package controllers

import (
	"context"
	"log"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"
)

// missedDelete logs the ConfigMaps that are deleted.
func missedDelete(e env) error {
	informer := e.newInformer()
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{DeleteFunc: func(object any) {
		// Flaw: a delete that only a relist reveals comes as a tombstone, on which the assertion below panics.
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok && !e.flawed {
			object = tombstone.Obj
		}
		log.Print("deleted ", object.(*corev1.ConfigMap).Name)
	}})
	if err != nil {
		return err
	}
	informer.RunWithContext(context.Background())
	return nil
}
