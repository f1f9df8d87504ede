// The report's header: the versions of the programs, the CPU, and the size of the run.

package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
)

var titles = map[string]string{
	"nginx": "nginx", "haproxy": "HAProxy", "traefik": "Traefik", gate: "shardgate", baseline: "Baseline",
	noProxy: "No proxy", "h2load": "h2load",
}

func describeRun(opts options) (string, error) {
	commands := map[string][]string{
		"nginx": {"nginx", "-v"}, "haproxy": {"haproxy", "-v"}, "traefik": {"traefik", "version"},
		gate: {opts.gate, "--version"}, baseline: {opts.baseline, "--version"}, "h2load": {"h2load", "--version"},
	}
	var versions []string
	for _, name := range append([]string{"h2load"}, opts.proxies...) {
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
	if opts.scale != 1 {
		scale = fmt.Sprintf(", at scale %g", opts.scale)
	}
	remark := ""
	if opts.endpoints > 1 {
		remark = fmt.Sprintf(" The gate reaches the origin through %d endpoints, and every other subject through one.", opts.endpoints)
	} else if opts.baseline != "" && opts.baseline == opts.gate {
		remark = " The baseline is the gate's own binary, so the ratios to it show only noise."
	}
	return fmt.Sprintf("%s, origin on Go %s. Two cores of %s. Rounds: %d%s.%s",
		strings.Join(versions, ", "), strings.TrimPrefix(runtime.Version(), "go"), cpu, opts.rounds, scale, remark), nil
}
