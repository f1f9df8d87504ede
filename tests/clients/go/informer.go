// A client-go shared informer with default settings.

package main

import (
	"context"
	"os"

	corev1 "k8s.io/api/core/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

func runInformer(ctx context.Context, namespace, contentType string) error {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	config.ContentType = contentType
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	informer := coreinformers.NewConfigMapInformer(client, namespace, 0, cache.Indexers{})
	go informer.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return ctx.Err()
	}
	return report(ctx, func() ([]corev1.ConfigMap, error) {
		var configMaps []corev1.ConfigMap
		for _, object := range informer.GetStore().List() {
			configMaps = append(configMaps, *object.(*corev1.ConfigMap))
		}
		return configMaps, nil
	})
}
