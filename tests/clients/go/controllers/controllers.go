// Package controllers holds small controllers that each have one bug known from the field, marked "Flaw:".
// The mended twin of each is the same code without that branch.
package controllers

import (
	"context"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

// A Controller runs until the process is killed, unless it cannot start or loses its leadership.
type Controller func(env) error

// ByName holds every controller.
var ByName = map[string]Controller{
	"assumed-order":     binderWith("assumed-order"),
	"dead-worker":       deadWorker,
	"dropped-write":     droppedWrite,
	"early-mark":        binderWith("early-mark"),
	"fatal-gone":        fatalGone,
	"forced-apply":      forcedApply,
	"full-discovery":    fullDiscovery,
	"generation-filter": generationFilter,
	"ignored-tombstone": binderWith("ignored-tombstone"),
	"impatient":         impatient,
	"leak":              leak,
	"lease-timeout":     leaseTimeout,
	"missed-delete":     missedDelete,
	"naive-loop":        naiveLoop,
	"no-pause":          noPause,
	"page-token":        pageToken,
	"relist-dies":       relistDies,
	"repeated-create":   repeatedCreate,
	"retry-watcher":     retryWatcher,
	"silent-watch":      silentWatch,
	"sync-timeout":      syncTimeout,
	"too-large":         tooLarge,
	"trusted-cache":     binderWith("trusted-cache"),
}

type env struct {
	flawed     bool
	namespace  string
	config     *rest.Config
	client     *kubernetes.Clientset
	configMaps coreclient.ConfigMapInterface
	backoff    *backoff
}

// Run runs the controller against the server in $KUBECONFIG.
func (c Controller) Run(namespace string, flawed bool) error {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	// The rate limiter would hide a hot loop.
	config.QPS = -1
	pauses := &backoff{}
	config.Wrap(pauses.noteRetryAfter)
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	return c(env{flawed, namespace, config, client, client.CoreV1().ConfigMaps(namespace), pauses})
}

func (e env) newInformer() cache.SharedIndexInformer {
	return coreinformers.NewConfigMapInformer(e.client, e.namespace, 0, cache.Indexers{})
}

// listOnce leaves retries to the caller. The typed client would make ten of its own on a Retry-After.
func (e env) listOnce(ctx context.Context, options metav1.ListOptions) (*corev1.ConfigMapList, error) {
	list := &corev1.ConfigMapList{}
	request := e.client.CoreV1().RESTClient().Get().Namespace(e.namespace).Resource("configmaps")
	return list, request.VersionedParams(&options, scheme.ParameterCodec).MaxRetries(0).Do(ctx).Into(list)
}

// idle sleeps, since the runtime would end an empty select as a deadlock once the connections close.
func idle() error {
	for {
		time.Sleep(time.Hour)
	}
}
