package controllers

import (
	"context"
	"log"
	"maps"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

const copySuffix = "-copy"

// A copier keeps a copy, NAME-copy, of each ConfigMap that has the label copy=yes.
type copier struct {
	env
	informer cache.SharedIndexInformer
	queue    workqueue.TypedRateLimitingInterface[string]
}

// droppedWrite copies ConfigMaps.
func droppedWrite(e env) error {
	c, err := startCopier(e)
	if err != nil {
		return err
	}
	cache.WaitForCacheSync(nil, c.informer.HasSynced)
	// Flaw: a failed write changes nothing, so no event comes to bring its key back.
	return c.work(!e.flawed)
}

// deadWorker copies ConfigMaps, and gives its cache three seconds to sync.
func deadWorker(e env) error {
	c, err := startCopier(e)
	if err != nil {
		return err
	}
	for !c.syncsWithin(3 * time.Second) {
		if e.flawed {
			// Flaw: the informer goes on and recovers, so the requests look healthy, but nothing takes its events.
			log.Print("giving up: ", errNotSynced)
			return idle()
		}
	}
	return c.work(true)
}

func startCopier(e env) (*copier, error) {
	pauses := workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstPause, lastPause)
	c := &copier{e, e.newInformer(), workqueue.NewTypedRateLimitingQueue(pauses)}
	enqueue := func(object any) {
		if name, err := cache.DeletionHandlingObjectToName(object); err == nil {
			c.queue.Add(strings.TrimSuffix(name.Name, copySuffix))
		}
	}
	_, err := c.informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    enqueue,
		UpdateFunc: func(_, object any) { enqueue(object) },
		DeleteFunc: enqueue,
	})
	go c.informer.Run(nil)
	return c, err
}

func (c *copier) syncsWithin(limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return cache.WaitForCacheSync(ctx.Done(), c.informer.HasSynced)
}

// work never returns.
func (c *copier) work(retries bool) error {
	for {
		name, _ := c.queue.Get()
		if err := attempt(func(ctx context.Context) error { return c.reconcile(ctx, name) }); err == nil {
			c.queue.Forget(name)
		} else if log.Print(err); retries {
			c.queue.AddRateLimited(name)
		}
		c.queue.Done(name)
	}
}

func (c *copier) reconcile(ctx context.Context, name string) (err error) {
	original, copied := c.cached(name), c.cached(name+copySuffix)
	isWanted := original != nil && original.Labels["copy"] == "yes"
	switch {
	case !isWanted && copied != nil:
		if err = c.configMaps.Delete(ctx, copied.Name, metav1.DeleteOptions{}); apierrors.IsNotFound(err) {
			return nil
		}
	case isWanted && copied == nil:
		copied = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name + copySuffix}, Data: original.Data}
		_, err = c.configMaps.Create(ctx, copied, metav1.CreateOptions{})
	case isWanted && !maps.Equal(original.Data, copied.Data):
		copied.Data = original.Data
		_, err = c.configMaps.Update(ctx, copied, metav1.UpdateOptions{})
	}
	return err
}

// cached returns an object that the caller may change, or nil.
func (c *copier) cached(name string) *corev1.ConfigMap {
	return cachedAs[corev1.ConfigMap](c.informer, c.namespace, name).DeepCopy()
}
