// Go clients that work in $NAMESPACE through $KUBECONFIG. The first argument picks one:
//
//   - `json` or `protobuf` for a client-go informer with that encoding, or `controller-runtime` for a
//     manager. Each keeps a cache of the ConfigMaps, and prints it as one line of JSON when it changes.
//   - `sync TIMEOUT` prints which steps of a controller's start-up work.
//   - `controller NAME flawed|mended` runs a controller with a known bug, or its twin without.
//   - `operator flawed|mended [FLAG...]` runs an operator with webhooks, which needs its Pod from operator/config.
//   - `kubelet ADDRESS CERT KEY` is no client: it serves an API server's exec, attach, port-forward and logs.
//
// A $NAMESPACE of `*` is all of them. $KUBE_FEATURE_WatchListClient picks client-go's way of listing.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"shardgate.test/clients/controllers"
	operator "shardgate.test/clients/operator/cmd"
)

func main() {
	ctx, args := context.Background(), os.Args[1:]
	var err error
	switch {
	case len(args) == 1 && args[0] == "json":
		err = runInformer(ctx, namespace(), runtime.ContentTypeJSON)
	case len(args) == 1 && args[0] == "protobuf":
		err = runInformer(ctx, namespace(), runtime.ContentTypeProtobuf)
	case len(args) == 1 && args[0] == "controller-runtime":
		err = runManager(namespace())
	case len(args) == 2 && args[0] == "sync":
		timeout, invalid := time.ParseDuration(args[1])
		if invalid != nil {
			usage()
		}
		err = runSync(ctx, namespace(), timeout)
	case len(args) == 3 && args[0] == "controller":
		controller, known := controllers.ByName[args[1]]
		if !known || args[2] != "flawed" && args[2] != "mended" {
			usage()
		}
		err = controller.Run(namespace(), args[2] == "flawed")
	case len(args) >= 2 && args[0] == "operator" && (args[1] == "flawed" || args[1] == "mended"):
		err = operator.Main(args[1] == "flawed", args[2:])
	case len(args) == 4 && args[0] == "kubelet":
		err = runKubelet(args[1], args[2], args[3])
	default:
		usage()
	}
	if err != nil {
		log.Fatal(err)
	}
}

func usage() {
	fmt.Fprintf(os.Stderr, `usage: clients json|protobuf|controller-runtime
       clients sync TIMEOUT (such as 5s)
       clients controller NAME flawed|mended
       clients operator flawed|mended [FLAG...]
       clients kubelet ADDRESS CERT KEY
NAME is one of: %s
`, strings.Join(slices.Sorted(maps.Keys(controllers.ByName)), " "))
	os.Exit(2)
}

func namespace() string {
	name := os.Getenv("NAMESPACE")
	if name == "" {
		log.Fatal("NAMESPACE is not set")
	}
	if name == "*" {
		return corev1.NamespaceAll
	}
	return name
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
