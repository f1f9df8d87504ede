// The report's header: the versions of the programs, the CPU, and the size of the run.

package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

var titles = map[string]string{
	"nginx": "nginx", "haproxy": "HAProxy", "traefik": "Traefik", gate: "shardgate", baseline: "Baseline",
	noProxy: "No proxy",
}

func describeRun(s *setup) (string, error) {
	commands := map[string][]string{
		"nginx": {"nginx", "-v"}, "haproxy": {"haproxy", "-v"}, "traefik": {"traefik", "version"},
		gate: {s.gate, "--version"}, baseline: {s.baseline, "--version"},
	}
	var versions []string
	for _, name := range s.proxies {
		out, err := exec.Command(commands[name][0], commands[name][1:]...).CombinedOutput()
		if err != nil {
			return "", fmt.Errorf("cannot run %s; install it, or see --proxies: %w", name, err)
		}
		versions = append(versions, fmt.Sprintf("%s %s", titles[name], regexp.MustCompile(`\d+\.\d+\.\d+`).Find(out)))
	}
	cpu := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	if model := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); model != nil {
		cpu = string(model[1])
	}
	scale := ""
	if s.scale != 1 {
		scale = fmt.Sprintf(", at scale %g", s.scale)
	}
	remark := ""
	if s.endpoints > 1 {
		remark = fmt.Sprintf(" The gate reaches the origin through %d endpoints, and every other subject through one.", s.endpoints)
	} else if s.baseline != "" && s.baseline == s.gate {
		remark = " The baseline is the gate's own binary, so the ratios to it show only noise."
	}
	return fmt.Sprintf("%s, origin and clients on Go %s. %s. %s. Rounds: %d%s.%s",
		strings.Join(versions, ", "), strings.TrimPrefix(runtime.Version(), "go"), cpu, describeCores(s), s.rounds, scale, remark), nil
}

func describeCores(s *setup) string {
	switch {
	case s.workers == 1:
		return "One worker on a core of its own, and the origin and the load on another"
	case slices.Contains(s.proxyCores, s.loadCore):
		return "Two workers on two cores, one of which they share with the origin and the load"
	default:
		return "Two workers on two cores of their own, and the origin and the load on a third"
	}
}
