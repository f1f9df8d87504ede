// The command line.

package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const usage = `Usage: scripts/bench [flags]

  --gate PATH      Measure this binary, instead of building the gate with Cargo's release profile
  --quick          Build the gate with Cargo's fast profile, which links sooner and may run slower
  --baseline PATH  Also measure this other gate binary, in the same rounds, and give the ratio to it in every row
  --endpoints N    Give the gate N URLs of the one origin, from 1 to 16; the baseline and peers keep one (default: 1)
  --kind KIND      The kind of the gate's shard. With kubernetes, it follows each watch, to carry it across a move (default: kcp)
  --only A,B       Works: %s
                   (default: all but calls, which needs perf and the right to trace)
  --proxies A,B    Proxies: %s
  --workers N      Workers of each proxy, 1 or 2. With only two cores, 2 share them with the origin and the load (default: 1)
  --rounds N       Samples of each figure (default: 3)
  --scale X        Multiply the requests, watches, clusters and bytes of each sample, by 0.01 to 2 (default: 1)
`

type options struct {
	gate      string
	baseline  string
	quick     bool
	endpoints int
	kind      string
	workers   int
	works     []work
	proxies   []string
	rounds    int
	scale     float64
}

func parseOptions(args []string) (opts options, err error) {
	var names, usual []string
	for _, work := range works {
		names = append(names, work.name)
		if !work.optional {
			usual = append(usual, work.name)
		}
	}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&opts.gate, "gate", "", "")
	flags.StringVar(&opts.baseline, "baseline", "", "")
	flags.BoolVar(&opts.quick, "quick", false, "")
	flags.IntVar(&opts.endpoints, "endpoints", 1, "")
	flags.StringVar(&opts.kind, "kind", "kcp", "")
	flags.IntVar(&opts.workers, "workers", 1, "")
	only := flags.String("only", strings.Join(usual, ","), "")
	proxies := flags.String("proxies", strings.Join(proxyNames, ","), "")
	flags.IntVar(&opts.rounds, "rounds", 3, "")
	flags.Float64Var(&opts.scale, "scale", 1, "")

	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprintf(os.Stderr, usage, strings.Join(names, ", "), strings.Join(proxyNames, ", "))
		return opts, err
	case err != nil:
		return opts, fmt.Errorf("%w; see --help", err)
	case flags.NArg() > 0:
		return opts, fmt.Errorf("%q is not a flag; see --help", flags.Arg(0))
	case opts.endpoints < 1 || opts.endpoints > 16:
		return opts, errors.New("--endpoints must be from 1 to 16")
	case opts.kind != "kcp" && opts.kind != "kubernetes":
		return opts, errors.New("--kind must be kcp or kubernetes")
	case opts.workers < 1 || opts.workers > 2:
		return opts, errors.New("--workers must be 1 or 2")
	case opts.rounds < 1:
		return opts, errors.New("--rounds must be at least 1")
	case !(opts.scale >= 0.01 && opts.scale <= 2):
		return opts, errors.New("--scale must be from 0.01 to 2")
	}
	if opts.gate, err = findBinary(opts.gate); err != nil {
		return opts, fmt.Errorf("--gate: %w", err)
	}
	if opts.baseline, err = findBinary(opts.baseline); err != nil {
		return opts, fmt.Errorf("--baseline: %w", err)
	}
	if opts.proxies, err = choose("--proxies", *proxies, proxyNames); err != nil {
		return opts, err
	}
	if opts.endpoints > 1 && !slices.Contains(opts.proxies, gate) {
		return opts, fmt.Errorf("--endpoints applies only to the gate; add %s to --proxies", gate)
	}
	if opts.baseline != "" {
		if !slices.Contains(opts.proxies, gate) {
			return opts, fmt.Errorf("--baseline is compared with the gate; add %s to --proxies", gate)
		}
		opts.proxies = append(opts.proxies, baseline)
	}
	if names, err = choose("--only", *only, names); err != nil {
		return opts, err
	}
	for _, work := range works {
		if slices.Contains(names, work.name) && len(work.subjects(opts.proxies)) > 0 {
			opts.works = append(opts.works, work)
		}
	}
	if len(opts.works) == 0 {
		return opts, fmt.Errorf("--only %s measures the gate alone; add %s to --proxies", *only, gate)
	}
	return opts, nil
}

// findBinary checks that a path can be run, and makes it absolute, because servers start in another folder. An empty
// path stays empty.
func findBinary(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return exec.LookPath(path)
}

// choose splits a flag's comma-separated list, rejects unknown names, and returns the rest in the order of known.
func choose(flag, list string, known []string) ([]string, error) {
	chosen := strings.Split(list, ",")
	for _, name := range chosen {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("%s: %q is not one of %s", flag, name, strings.Join(known, ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(known), func(name string) bool { return !slices.Contains(chosen, name) }), nil
}

// needs names the programs that scripts/bench has to install or build. The gate is named with the Cargo profile to
// build it with, as in "shardgate:release".
func (o options) needs() ([]string, error) {
	// parseOptions cannot check this, because scripts/bench adds --gate to the user's flags once it has built the gate.
	if o.quick && o.gate != "" {
		return nil, errors.New("--quick chooses how to build the gate, and --gate skips the build; give only one")
	}
	profile := "release"
	if o.quick {
		profile = "fast"
	}
	// The list is never empty, which would mean that --help was given.
	programs := []string{"go"}
	if slices.ContainsFunc(o.works, func(w work) bool { return w.needsAPIServer }) {
		programs = append(programs, "kube-apiserver")
	}
	for _, name := range o.proxies {
		if isPeer(name) {
			programs = append(programs, name)
		} else if name == gate && o.gate == "" {
			programs = append(programs, gate+":"+profile)
		}
	}
	return programs, nil
}
