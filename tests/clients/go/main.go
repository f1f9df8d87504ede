// Keeps a cache of the ConfigMaps in $NAMESPACE, and prints it as one line of JSON when it changes.
//
// The argument picks the client: `json` or `protobuf` for a client-go informer with that encoding, or
// `controller-runtime` for a manager. $KUBE_FEATURE_WatchListClient picks client-go's way of listing.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: clients json|protobuf|controller-runtime")
	}
	ctx, namespace := context.Background(), os.Getenv("NAMESPACE")
	if namespace == "" {
		log.Fatal("NAMESPACE is not set")
	}
	var err error
	switch mode := os.Args[1]; mode {
	case "json":
		err = runInformer(ctx, namespace, runtime.ContentTypeJSON)
	case "protobuf":
		err = runInformer(ctx, namespace, runtime.ContentTypeProtobuf)
	case "controller-runtime":
		err = runManager(namespace)
	default:
		err = fmt.Errorf("unknown mode %q", mode)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// report polls a cache until ctx ends, and prints it at first and after each change.
func report(ctx context.Context, list func() ([]corev1.ConfigMap, error)) error {
	var printed map[string]string
	for tick := time.Tick(50 * time.Millisecond); ctx.Err() == nil; <-tick {
		configMaps, err := list()
		if err != nil {
			return err
		}
		values := map[string]string{}
		for _, configMap := range configMaps {
			values[configMap.Name] = configMap.Data["v"]
		}
		if printed != nil && maps.Equal(values, printed) {
			continue
		}
		if err := json.NewEncoder(os.Stdout).Encode(map[string]any{"cache": values}); err != nil {
			return err
		}
		printed = values
	}
	return nil
}
