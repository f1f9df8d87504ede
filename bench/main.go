// Command bench measures the gate beside other proxies, and prints Markdown tables. scripts/bench runs it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
)

func main() {
	log.SetFlags(0)
	if err := dispatch(os.Args[1:]); err != nil && !errors.Is(err, flag.ErrHelp) {
		log.Fatalf("bench: %v", err)
	}
}

func dispatch(args []string) error {
	if len(args) >= 2 && args[0] == "origin" {
		return serveOrigin(args[1:])
	}
	if len(args) == 4 && args[0] == "pacer" {
		requests, badRequests := strconv.Atoi(args[2])
		rate, badRate := strconv.Atoi(args[3])
		if err := errors.Join(badRequests, badRate); err != nil {
			return err
		}
		return runPacer(args[1], requests, rate)
	}
	if len(args) == 0 || (args[0] != "needs" && args[0] != "run") {
		return errors.New("run this through scripts/bench")
	}
	opts, err := parseOptions(args[1:])
	if err != nil {
		return err
	}
	if args[0] == "needs" {
		programs, err := opts.needs()
		fmt.Println(strings.Join(programs, " "))
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	err = run(ctx, opts)
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

func run(ctx context.Context, opts options) error {
	setup, err := newSetup(opts)
	if err != nil {
		return err
	}
	defer os.RemoveAll(setup.dir)
	header, err := describeRun(setup)
	if err != nil {
		return err
	}
	ticksBefore, err := readCoreTicks(setup.cores()...)
	if err != nil {
		return err
	}
	for _, work := range opts.works {
		if err := work.run(ctx, setup); err != nil {
			return err
		}
	}
	ticks, err := readCoreTicks(setup.cores()...)
	if err != nil {
		return err
	}
	fmt.Printf("%s Steal time: %.2f%% of the cores' time.\n\n", header, ticks.percentStolenSince(ticksBefore))
	setup.report.printBeside(opts.proxies)
	setup.report.printAlone()
	setup.report.notes = append(setup.report.notes, setup.steals.notes()...)
	setup.report.printNotes()
	return nil
}
