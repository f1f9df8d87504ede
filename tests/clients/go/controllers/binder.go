package controllers

import (
	"context"
	"log"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

const (
	bindingSuffix = "-binding"
	credentials   = "credentials"
)

// A binder gives each ConfigMap with the label bind=yes a Secret, NAME-binding, with the data of the Secret "credentials".
// It then marks the ConfigMap as bound. Each flaw needs one exact moment to show, and all have the same mended twin.
type binder struct {
	env
	flaw            string
	owners, secrets cache.SharedIndexInformer
	queue           workqueue.TypedRateLimitingInterface[string]
}

func binderWith(flaw string) Controller {
	return func(e env) error {
		pauses := workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstPause, lastPause)
		secrets := coreinformers.NewSecretInformer(e.client, e.namespace, 0, cache.Indexers{})
		b := &binder{e, "", e.newInformer(), secrets, workqueue.NewTypedRateLimitingQueue(pauses)}
		if e.flawed {
			b.flaw = flaw
		}
		return b.run()
	}
}

func (b *binder) run() error {
	for _, informer := range []cache.SharedIndexInformer{b.owners, b.secrets} {
		if _, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: b.enqueue,
			UpdateFunc: func(old, object any) {
				// A list reports every object as updated, changed or not.
				if old.(metav1.Object).GetResourceVersion() != object.(metav1.Object).GetResourceVersion() {
					b.enqueue(object)
				}
			},
			DeleteFunc: b.enqueue,
		}); err != nil {
			return err
		}
		go informer.Run(nil)
	}
	cache.WaitForCacheSync(nil, b.owners.HasSynced, b.secrets.HasSynced)
	for {
		name, _ := b.queue.Get()
		if err := attempt(func(ctx context.Context) error { return b.reconcile(ctx, name) }); err == nil {
			b.queue.Forget(name)
		} else {
			log.Print(err)
			b.queue.AddRateLimited(name)
		}
		b.queue.Done(name)
	}
}

func (b *binder) enqueue(object any) {
	name, err := cache.DeletionHandlingObjectToName(object)
	_, isTombstone := object.(cache.DeletedFinalStateUnknown)
	switch {
	case err != nil:
	case isTombstone && b.flaw == "ignored-tombstone":
		// Flaw: a deletion that only a list reveals comes as a tombstone, and no other event follows.
	case name.Name != credentials:
		b.queue.Add(strings.TrimSuffix(name.Name, bindingSuffix))
	case b.flaw == "assumed-order":
		// Flaw: the credentials were made first, but their event can come last, and then nothing brings the owner back.
	default:
		for _, owner := range b.owners.GetStore().List() {
			b.queue.Add(owner.(*corev1.ConfigMap).Name)
		}
	}
}

func (b *binder) reconcile(ctx context.Context, name string) error {
	owner, binding := cachedAs[corev1.ConfigMap](b.owners, b.namespace, name), b.secret(name+bindingSuffix)
	if owner == nil || owner.Labels["bind"] != "yes" {
		return b.unbind(ctx, name, binding)
	}
	source := b.secret(credentials)
	if source == nil {
		return nil
	}
	if b.flaw == "early-mark" {
		// Flaw: the mark is written first, and from then on stands for work that may never have been done.
		if owner.Annotations["bound"] == "yes" {
			return nil
		}
		if err := b.mark(ctx, owner); err != nil {
			return err
		}
		return b.bind(ctx, name, source)
	}
	if binding == nil {
		if err := b.bind(ctx, name, source); err != nil {
			return err
		}
	}
	return b.mark(ctx, owner)
}

func (b *binder) bind(ctx context.Context, name string, source *corev1.Secret) error {
	if exists, err := b.exists(ctx, name); err != nil || !exists {
		return err
	}
	binding := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name + bindingSuffix}, Data: maps.Clone(source.Data)}
	_, err := b.client.CoreV1().Secrets(b.namespace).Create(ctx, binding, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func (b *binder) unbind(ctx context.Context, name string, binding *corev1.Secret) error {
	if binding == nil {
		return nil
	}
	// Flaw: a cache can be older than what this controller has already seen, so the owner may be back.
	if b.flaw != "trusted-cache" {
		if exists, err := b.exists(ctx, name); err != nil || exists {
			return err
		}
	}
	err := b.client.CoreV1().Secrets(b.namespace).Delete(ctx, binding.Name, metav1.DeleteOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (b *binder) mark(ctx context.Context, owner *corev1.ConfigMap) error {
	if owner.Annotations["bound"] == "yes" {
		return nil
	}
	owner = owner.DeepCopy()
	metav1.SetMetaDataAnnotation(&owner.ObjectMeta, "bound", "yes")
	_, err := b.configMaps.Update(ctx, owner, metav1.UpdateOptions{})
	return err
}

// exists asks the server, and not the cache, whether the owner is there and wants a binding.
func (b *binder) exists(ctx context.Context, name string) (bool, error) {
	owner, err := b.configMaps.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil && owner.Labels["bind"] == "yes", err
}

func (b *binder) secret(name string) *corev1.Secret {
	return cachedAs[corev1.Secret](b.secrets, b.namespace, name)
}

// cachedAs returns the cache's own object, or nil.
func cachedAs[T any](informer cache.SharedIndexInformer, namespace, name string) *T {
	object, _, _ := informer.GetStore().GetByKey(namespace + "/" + name)
	typed, _ := object.(*T)
	return typed
}
