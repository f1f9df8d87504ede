// The work "commands": how long each command and admin route takes, on a small gate and on a very large one.

package main

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// repeats is how often each step is timed. Its figure is the median.
const repeats = 5

// The steps run in this order, so a step can rely on those before it. A step is an admin route if it begins with a
// method, and may then end with a body. Any other is a command, in which CONFIG stands for the gate's config file.
var steps = []string{
	"PUT /v1/migrations/c0000001",
	"GET /v1/migrations/c0000001",
	"GET /v1/clusters/c0000001/unknown-writes",
	"POST /v1/migrations/c0000001/finish",
	`PUT /v1/migrations/c0000002 {"deadline":"1m"}`,
	"DELETE /v1/migrations/c0000002",
	"GET /v1/migrations",
	"GET /v1/clusters",
	"GET /v1/clusters?find=team-7",
	"GET /v1/clusters/" + cluster + "/clients",
	"GET /v1/clusters/c0000001/report",
	"GET /v1/clusters/c0000001/history",
	"GET /v1/history",
	`PUT /v1/faults/slow {"match":{"verbs":["patch"]},"respond":{"code":503}}`,
	"GET /v1/faults/slow",
	"GET /v1/faults",
	"DELETE /v1/faults/slow",
	"DELETE /v1/faults",
	"GET /v1/status",
	"GET /ui",
	"GET /v1/ui/gate",
	"GET /v1/ui/migrations",
	"GET /v1/ui/migrations?cluster=" + cluster,
	"GET /livez",
	"GET /readyz",
	"GET /metrics",
	"GET /openapi.json",
	"migration start c0000003 CONFIG",
	"migration wait c0000003 --for Migrating CONFIG",
	"migration finish c0000003 CONFIG",
	"migration start c0000004 --deadline 1m CONFIG",
	"migration abort c0000004 CONFIG",
	"migration list CONFIG",
	"migration report c0000003 CONFIG",
	"migration history CONFIG",
	"status CONFIG",
	"clusters CONFIG",
	"clusters team-7 CONFIG",
	"clients " + cluster + " CONFIG",
	"fault add slow --verb patch --respond 503 CONFIG",
	"fault list CONFIG",
	"fault remove slow CONFIG",
	"fault clear CONFIG",
	"check CONFIG",
	"certs --dir trial --force",
	"completions bash",
	"scenario list",
	"scenario show watch-drops",
}

func sampleCommands(r *rig, name string) error {
	return compareSizes(r, name, [2]int{100, r.scaled(100_000)}, func(r *rig, records int, times *stepTimes) error {
		return timeGate(r, name, records, times)
	})
}

// compareSizes measures at a small and a large size, each with fresh processes, and reports every step.
func compareSizes(r *rig, name string, sizes [2]int, measure func(r *rig, size int, times *stepTimes) error) error {
	var times [2]stepTimes
	for i, size := range sizes {
		if err := r.withRig(r.ctx, func(r *rig) error { return measure(r, size, &times[i]) }); err != nil {
			return err
		}
	}
	for _, step := range times[0].order {
		title := fmt.Sprintf("`%s` among %s, against %d (ms)", strings.ReplaceAll(step, " CONFIG", ""), thousands(sizes[1]), sizes[0])
		r.report.against(row{title, ratioOnly}, name, median(times[1].millis[step]), median(times[0].millis[step]))
	}
	return nil
}

// stepTimes holds milliseconds by step.
type stepTimes struct {
	order  []string
	millis map[string][]float64
}

func (t *stepTimes) time(step string, do func() error) error {
	from := time.Now()
	if err := do(); err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	if t.millis == nil {
		t.millis = map[string][]float64{}
	}
	if t.millis[step] == nil {
		t.order = append(t.order, step)
	}
	t.millis[step] = append(t.millis[step], time.Since(from).Seconds()*1000)
	return nil
}

func (t *stepTimes) timeSteps(p *server, steps []string) error {
	for _, step := range steps {
		if err := t.time(step, func() error { return p.do(step) }); err != nil {
			return err
		}
	}
	return nil
}

// timeGate starts a gate with that many records of migrations, and a tenth as many declared clusters and open watches.
func timeGate(r *rig, name string, records int, times *stepTimes) error {
	clusters := make([]string, records/10)
	for i := range clusters {
		clusters[i] = fmt.Sprintf("c%07d", i)
	}
	r.state = stateFile(records)
	var p *server
	if err := times.time("serve", func() (err error) {
		p, err = r.startProxy(name, clusters...)
		return err
	}); err != nil {
		return err
	}
	if _, err := watchThrough(p, cluster, records/10); err != nil {
		return err
	}
	for range repeats {
		if err := times.timeSteps(p, steps); err != nil {
			return err
		}
		if err := times.time("SIGHUP", p.reload); err != nil {
			return err
		}
	}
	return nil
}

func (s *server) do(step string) error {
	words := strings.Fields(step)
	if words[0] == strings.ToUpper(words[0]) {
		return s.adminWith(words[0], words[1], strings.Join(words[2:], " "))
	}
	step = strings.ReplaceAll(step, "CONFIG", "--config shardgate.yaml")
	binary := map[string]string{gate: s.rig.gate, baseline: s.rig.baseline}[s.name]
	cmd := command(s.rig.ctx, append([]string{binary}, strings.Fields(step)...)...)
	var problems strings.Builder
	cmd.Dir, cmd.Stderr = s.config.Dir, &problems
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%w: %s", err, problems.String())
	}
	return nil
}

// reload returns once the gate has logged one more reload.
func (s *server) reload() error {
	reloads := func() int {
		log, _ := os.ReadFile(s.log)
		return strings.Count(string(log), "reloaded")
	}
	before := reloads()
	err := syscall.Kill(s.pid, syscall.SIGHUP)
	for err == nil && reloads() == before {
		time.Sleep(time.Millisecond)
		err = s.rig.ctx.Err()
	}
	return err
}

// stateFile is a state.json in which that many clusters have been migrated, each with a workspace path.
func stateFile(records int) []byte {
	const record = `"c%07[1]d":{"cluster":"c%07[1]d","phase":"Completed","owner":"admin","origin":"origin","destination":null,` +
		`"paths":["root:org-%[2]d:team-%[1]d"],"hold":null,"fence":null,"revision":%[3]d,` +
		`"startedAt":"2025-03-14T09:26:53Z","endedAt":"2025-03-14T09:27:53Z"}`
	all := make([]string, records)
	for i := range all {
		all[i] = fmt.Sprintf(record, i, i%100, i+1)
	}
	state := fmt.Sprintf(`{"revision":%d,"migrations":{%s}}`, records, strings.Join(all, ","))
	return fmt.Appendf(nil, `{"version":1,"sha256":"%x","state":%s}`, sha256.Sum256([]byte(state)), state)
}

func (c config) writeState(name string, content []byte) error {
	dir := filepath.Join(c.Dir, "state")
	return cmp.Or(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, name), content, 0o600))
}
