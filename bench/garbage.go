// Stops the origin's garbage collector while latency is measured. On the origin's one core, a collection holds requests up
// for milliseconds, several times a second. That would set p99, whichever proxy is measured.

package main

import (
	"fmt"
	"net/http"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
)

const (
	stopCollectingPath = "/stop-collecting"
	// garbagePerGet is a little more than the bytes that the origin allocates for a GET.
	garbagePerGet = 8 << 10
)

// stopCollecting makes the rig's origin ready to answer that many GETs with no collection.
func (r *rig) stopCollecting(requests int) error {
	_, err := r.origin.call(http.MethodPost, fmt.Sprintf("%s?requests=%d", stopCollectingPath, requests), http.StatusOK)
	return err
}

// serveStopCollecting also touches and frees the memory that the GETs will take, so that they cause no page faults.
func serveStopCollecting(w http.ResponseWriter, r *http.Request) {
	requests, err := strconv.Atoi(r.URL.Query().Get("requests"))
	if err != nil || requests < 0 {
		http.Error(w, "requests must be a count", http.StatusBadRequest)
		return
	}
	debug.SetGCPercent(-1)
	room := make([]byte, requests*garbagePerGet)
	for at := 0; at < len(room); at += os.Getpagesize() {
		room[at] = 1
	}
	runtime.GC()
}
