// The origin's JSON. Sizes are exact, so that a client can tell a short body by counting.

package main

import (
	"fmt"
	"io"
	"strings"
)

const (
	objectSize   = 2000
	eventSize    = 1000 // with its newline
	listItems    = 4000 // of objectSize: 8 MB
	listVersion  = "48210000"
	laterVersion = "48210001"
)

type listKind struct{ versionPlace, collection, head, tail string }

var (
	builtIn = listKind{
		"first",
		"/api/v1/namespaces/default/configmaps",
		`{"kind":"ConfigMapList","apiVersion":"v1","metadata":{"resourceVersion":"` + listVersion + `"},"items":[`,
		"]}\n",
	}
	// The keys of a custom resource are sorted, so the list's version comes after all its items.
	custom = listKind{
		"last",
		"/apis/example.com/v1/namespaces/default/widgets",
		`{"apiVersion":"example.com/v1","items":[`,
		`],"kind":"WidgetList","metadata":{"continue":"","resourceVersion":"` + listVersion + `"}}` + "\n",
	}
)

func (k listKind) size(count int) int { return len(k.head) + count*(objectSize+1) - 1 + len(k.tail) }

// write repeats the items if it needs more than there are.
func (k listKind) write(w io.Writer, items []byte, count int) {
	io.WriteString(w, k.head)
	for left := count*(objectSize+1) - 1; left > 0; left -= len(items) {
		w.Write(items[:min(left, len(items))])
	}
	io.WriteString(w, k.tail)
}

// items is listItems objects, with a comma after each.
func items() (all []byte) {
	for number := range listItems {
		all = append(append(all, object(number, objectSize)...), ',')
	}
	return all
}

func event(number int) []byte {
	const head, tail = `{"type":"MODIFIED","object":`, "}\n"
	return fmt.Append(nil, head, string(object(20_000+number, eventSize-len(head)-len(tail))), tail)
}

// object is a ConfigMap. Its data is short keys, and values with escapes, which cost a scanner more than one long string.
func object(number, size int) []byte {
	text := fmt.Appendf(nil, `{"kind":"ConfigMap","apiVersion":"v1","metadata":{"name":"settings-%d","namespace":"default",`+
		`"uid":"%s","resourceVersion":"%d","creationTimestamp":"2025-03-14T09:26:53Z",`+
		`"labels":{"app.kubernetes.io/managed-by":"Helm","app.kubernetes.io/name":"checkout"},`+
		`"annotations":{"kcp.io/cluster":"%s","meta.helm.sh/release-name":"checkout"},`+
		`"managedFields":[{"manager":"helm","operation":"Update","apiVersion":"v1","time":"2025-03-14T09:26:53Z",`+
		`"fieldsType":"FieldsV1","fieldsV1":{"f:data":{".":{},"f:notes":{}},"f:metadata":{"f:labels":{".":{},`+
		`"f:app.kubernetes.io/managed-by":{},"f:app.kubernetes.io/name":{}}}}}]},"data":{`,
		number, uid(uint64(number+1)), 48_200_000+number, cluster)
	for key := 0; len(text) < size-100; key++ {
		text = fmt.Appendf(text, `"backend-%d.yaml":"host: \"db-%d.internal\"\nport: 5432\ntimeout: 30s\n",`, key, key)
	}
	const last = `"notes":"%s"}}`
	return fmt.Appendf(text, last, strings.Repeat("x", size-len(text)-len(last)+len("%s")))
}

func uid(seed uint64) string {
	a, b := seed*0x9e3779b97f4a7c15, seed*0xc2b2ae3d27d4eb4f
	return fmt.Sprintf("%08x-%04x-%04x-%04x-%012x", a>>32, uint16(a>>16), uint16(a), b>>48, b&(1<<48-1))
}
