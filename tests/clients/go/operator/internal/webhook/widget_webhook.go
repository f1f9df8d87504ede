// Package webhook defaults, validates and converts Widgets. It also serves an aggregated API without resources.
package webhook

import (
	"context"
	"encoding/json"
	"net/http"
	"os"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

const maxSize = 10

// The name of a Widget's size in each version.
var sizeFields = map[string]string{"shardgate.test/v1": "size", "shardgate.test/v2": "replicas"}

type widget struct {
	APIVersion string         `json:"apiVersion"`
	Kind       string         `json:"kind"`
	Metadata   map[string]any `json:"metadata"`
	Spec       map[string]any `json:"spec"`
}

func Register(server webhook.Server) {
	server.Register("/mutate", &admission.Webhook{Handler: admission.HandlerFunc(mutate)})
	server.Register("/validate", &admission.Webhook{Handler: admission.HandlerFunc(validate)})
	server.Register("/convert", http.HandlerFunc(convert))
	server.Register("/apis/stats.shardgate.test/v1", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Warning", `299 - "asked by `+r.Header.Get("X-Remote-User")+`"`)
		reply(w, metav1.APIResourceList{GroupVersion: "stats.shardgate.test/v1"})
	}))
}

func mutate(_ context.Context, request admission.Request) admission.Response {
	var object widget
	if err := json.Unmarshal(request.Object.Raw, &object); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	if object.Spec["colour"] != nil {
		return admission.Allowed("")
	}
	return admission.Patched("", webhook.JSONPatchOp{Operation: "add", Path: "/spec/colour", Value: os.Getenv("COLOUR")})
}

func validate(_ context.Context, request admission.Request) admission.Response {
	var object widget
	if err := json.Unmarshal(request.Object.Raw, &object); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	size, _ := object.Spec["size"].(float64)
	return admission.ValidationResponse(size <= maxSize, "the Widget is too large")
}

func convert(w http.ResponseWriter, r *http.Request) {
	var review struct {
		Request struct {
			UID               string
			DesiredAPIVersion string
			Objects           []*widget
		}
	}
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	request := review.Request
	for _, object := range request.Objects {
		if size, isSet := object.Spec[sizeFields[object.APIVersion]]; isSet {
			delete(object.Spec, sizeFields[object.APIVersion])
			object.Spec[sizeFields[request.DesiredAPIVersion]] = size
		}
		object.APIVersion = request.DesiredAPIVersion
	}
	response := map[string]any{"uid": request.UID, "convertedObjects": request.Objects, "result": metav1.Status{Status: "Success"}}
	reply(w, map[string]any{"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response})
}

func reply(w http.ResponseWriter, body any) {
	w.Header().Set("Content-Type", "application/json")
	// The API server reports a reply that breaks off.
	_ = json.NewEncoder(w).Encode(body)
}
