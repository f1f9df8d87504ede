package controllers

import (
	"context"
	"errors"
	"log"
	"time"

	"k8s.io/client-go/tools/cache"
)

var errNotSynced = errors.New("timed out waiting for the first sync")

// syncTimeout gives its informer three seconds to sync.
func syncTimeout(e env) error {
	for !startInformer(e) {
		if e.flawed {
			// Flaw: the process lives on and looks healthy, but nothing starts the informer again.
			log.Print("giving up: ", errNotSynced)
			return idle()
		}
		e.backoff.pause(errNotSynced)
	}
	log.Print("synced")
	return idle()
}

// startInformer makes a new one each time, since a stopped informer cannot run again.
func startInformer(e env) (synced bool) {
	informer, stop := e.newInformer(), make(chan struct{})
	go informer.Run(stop)
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	if synced = cache.WaitForCacheSync(ctx.Done(), informer.HasSynced); !synced {
		close(stop)
	}
	return synced
}
