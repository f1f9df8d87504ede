// Works for the gate alone: whether its costs grow with the watches, the clusters or the size of a list.

package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
)

func sampleScale(r *rig, name string) error {
	var kib, micros [2]float64
	counts := [2]int{r.scaled(watches), r.scaled(10 * watches)}
	for i, broadcasts := range [2]int{6, 2} {
		// Each count of watches gets an origin of its own, so that a broadcast reaches only the watches being measured.
		err := r.withRig(r.ctx, func(r *rig) error {
			open, err := watchesOnFreshProxy(r, name, counts[i])
			if err != nil {
				return err
			}
			if kib[i], err = open.kibEach(); err != nil {
				return err
			}
			micros[i], err = open.eventCost(broadcasts)
			return err
		})
		if err != nil {
			return err
		}
	}
	among := fmt.Sprintf("among %s watches, against %s", thousands(counts[1]), thousands(counts[0]))
	r.report.against(row{"Open watch " + among + " (KiB)", 1}, name, kib[1], kib[0])
	r.report.against(row{"1 KB event " + among + " (µs)", 1}, name, micros[1], micros[0])
	return nil
}

func sampleClusters(r *rig, name string) error {
	others := make([]string, r.scaled(10_000)-1)
	for i := range others {
		others[i] = fmt.Sprintf("c%07d", i)
	}
	crowded, err := r.startProxy(name, others...)
	if err != nil {
		return err
	}
	migrating := others[:r.scaled(1_000)]
	for _, other := range migrating {
		if err := crowded.startMigration(other); err != nil {
			return err
		}
	}
	lone, err := r.startProxy(name)
	if err != nil {
		return err
	}
	gets := smallGets(cluster)
	micros, err := inTurns(10, r.scaled(3_000), trial{crowded, gets}, trial{lone, gets})
	if err != nil {
		return err
	}
	title := fmt.Sprintf("2 KB GET with %s clusters and %s migrations, against one cluster (µs)",
		thousands(len(others)+1), thousands(len(migrating)))
	r.report.against(row{title, 1.05}, name, micros[0], micros[1])
	return nil
}

func sampleSlow(r *rig, name string) error {
	items := r.scaled(250_000)
	for _, state := range []string{"unfenced", "fenced"} {
		p, err := r.startWarmProxy(name)
		if err != nil {
			return err
		}
		// A custom resource's list has its version last, so the fence has to scan all of it.
		if state == "fenced" {
			if err := p.fence(custom, cluster); err != nil {
				return err
			}
		}
		kib, err := p.peakGrowthKiB(func() error { return readSlowly(p, custom.path(cluster, items), custom.size(items)) })
		if err != nil {
			return err
		}
		if err := p.resume(custom, cluster, http.StatusOK); err != nil {
			return err
		}
		title := fmt.Sprintf("Peak memory added by a %d MB list to a slow reader, %s (MiB)", items*objectSize/1e6, state)
		r.report.absolute(row{title, 16}, name, kib/1024)
	}
	return nil
}

// readSlowly pauses after each megabyte, which keeps it under 200 MB a second. Twice it stalls for so long that a proxy
// that read ahead would take in a large part of the list.
func readSlowly(s *server, path string, size int) error {
	answer, err := s.open(s.rig.transport, http.MethodGet, path, http.StatusOK)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	const megabyte = 1_000_000
	for read := 0; ; {
		if read == 0 || read/megabyte == size/2/megabyte {
			time.Sleep(500 * time.Millisecond)
		}
		time.Sleep(5 * time.Millisecond)
		more, err := io.CopyN(io.Discard, answer.Body, megabyte)
		read += int(more)
		if errors.Is(err, io.EOF) && read == size {
			return nil
		}
		if err != nil {
			return fmt.Errorf("a list ended after %d of %d bytes: %w", read, size, err)
		}
	}
}
