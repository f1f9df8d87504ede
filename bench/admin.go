// The gate's admin API.

package main

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

func (s *server) admin(method, path string) error { return s.adminWith(method, path, "") }

func (s *server) adminWith(method, path, body string) error {
	token, err := os.ReadFile(filepath.Join(s.config.Dir, "state", "admin.token"))
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(s.rig.ctx, method, "http://"+s.config.Admin+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	answer, err := send(s.rig.transport, request, http.StatusOK)
	if err != nil {
		return err
	}
	return discard(answer)
}

func (s *server) startMigration(cluster string) error {
	return s.admin(http.MethodPut, "/v1/migrations/"+cluster)
}

// fence starts and finishes a migration to the same shard, which leaves the cluster fenced. It checks that the gate
// then answers 410 to a resource version that no list through the fence has carried.
func (s *server) fence(kind listKind, cluster string) error {
	if err := s.startMigration(cluster); err != nil {
		return err
	}
	if err := s.admin(http.MethodPost, "/v1/migrations/"+cluster+"/finish"); err != nil {
		return err
	}
	return s.resume(kind, cluster, http.StatusGone)
}

// setFloor starts a migration, and finishes it with listVersion as the floor. It checks that the gate expires that
// version and passes the next, which a fence would expire too.
func (s *server) setFloor(cluster string) error {
	if err := s.startMigration(cluster); err != nil {
		return err
	}
	if err := s.admin(http.MethodPost, "/v1/migrations/"+cluster+"/finish?floor="+listVersion); err != nil {
		return err
	}
	if err := s.resume(builtIn, cluster, http.StatusGone); err != nil {
		return err
	}
	_, err := s.call(http.MethodGet, builtIn.path(cluster, 1)+"&resourceVersion="+laterVersion, http.StatusOK)
	return err
}

// resume asks for a list at listVersion, and checks the status. A fenced cluster answers 410 until the gate has seen
// that version in one of the origin's lists, so a 200 proves that the gate did scan a list.
func (s *server) resume(kind listKind, cluster string, want int) error {
	if _, err := s.call(http.MethodGet, resumePath(kind, cluster), want); err != nil {
		return fmt.Errorf("checking the fence: %w", err)
	}
	return nil
}

func resumePath(kind listKind, cluster string) string {
	return kind.path(cluster, 1) + "&resourceVersion=" + listVersion
}
