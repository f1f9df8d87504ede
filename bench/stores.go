// The work "stores": like "commands", for those that need real API servers. These move a cluster, or have replicas.

package main

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
)

// fillers is how many callers at once fill a store before it is timed.
const fillers = 100

// Each of these runs once, because it changes where the cluster is.
var moveSteps = []string{
	"move " + cluster + " --to other --dry-run CONFIG",
	"move " + cluster + " --to other CONFIG",
	"unseal origin --dry-run --force CONFIG",
	"move " + cluster + " --to origin CONFIG",
	"retire other CONFIG",
	"raise origin --above 100000 CONFIG",
}

var replicaSteps = []string{
	`PUT /v1/migrations/shared {"deadline":"1m"}`,
	"POST /v1/migrations/shared/finish",
	"GET /v1/replicas",
	"GET /v1/peer",
	"replica list CONFIG",
}

// A realShard fills the gate's template.
type realShard struct{ Name, Address, Etcd, Kubeconfig string }

func sampleStores(r *rig, name string) error {
	return compareSizes(r, name, [2]int{10, r.scaled(10_000)}, func(r *rig, size int, times *stepTimes) error {
		origin, first, err := r.startShard("origin")
		if err != nil {
			return err
		}
		if err := timeReplica(r, name, first, size, times); err != nil {
			return err
		}
		_, second, err := r.startShard("other")
		if err != nil {
			return err
		}
		if err := inParallel(fillers, size, func(_, i int) error {
			return origin.write(r.transport, http.MethodPost, configMaps, configMap(fmt.Sprint("c", i), i), http.StatusCreated)
		}); err != nil {
			return err
		}
		r.origin, r.isReal, r.store, r.shards = origin, true, "", []realShard{first, second}
		p, err := r.startProxy(name)
		if err != nil {
			return err
		}
		return times.timeSteps(p, moveSteps)
	})
}

// timeReplica starts a gate that stores its state on a real server, and migrates that many clusters first.
func timeReplica(r *rig, name string, store realShard, records int, times *stepTimes) error {
	return r.withRig(r.ctx, func(r *rig) error {
		r.store = store.Kubeconfig
		p, err := r.startProxy(name)
		if err != nil {
			return err
		}
		if err := inParallel(fillers, records, func(_, i int) error {
			path := fmt.Sprintf("/v1/migrations/c%07d", i)
			return cmp.Or(p.adminWith(http.MethodPut, path, `{"deadline":"9m"}`), p.admin(http.MethodPost, path+"/finish"))
		}); err != nil {
			return err
		}
		for range repeats {
			if err := times.timeSteps(p, replicaSteps); err != nil {
				return err
			}
		}
		return times.timeSteps(p, []string{"replica remove one --force CONFIG"})
	})
}

func (r *rig) startShard(name string) (*server, realShard, error) {
	s, etcd, err := r.startAPIServer()
	if err != nil {
		return nil, realShard{}, err
	}
	const kubeconfig = `{"apiVersion":"v1","kind":"Config","current-context":"c",
"contexts":[{"name":"c","context":{"cluster":"c","user":"c","namespace":"default"}}],
"clusters":[{"name":"c","cluster":{"server":%q,"certificate-authority":"ca.crt"}}],
"users":[{"name":"c","user":{"token":%q}}]}`
	shard := realShard{name, s.address, etcd, filepath.Join(r.dir, name+".kubeconfig")}
	return s, shard, os.WriteFile(shard.Kubeconfig, fmt.Appendf(nil, kubeconfig, s.url(""), serviceAccountToken()), 0o600)
}
