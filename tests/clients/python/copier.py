"""Keeps a copy of each ConfigMap in $NAMESPACE that has the label copy=yes, with the official client.

Usage: copier.py second-child|recreate flawed|mended

Each has one bug, marked "Flaw:", and its mended twin is the same code without that branch.
"""

import logging
import os
import secrets
import sys
import time
from typing import Any

from kubernetes import client, config, watch
from kubernetes.client.rest import ApiException
from urllib3.exceptions import HTTPError

PAUSE_SECONDS = 1
CONFLICT = 409

log = logging.getLogger(__name__)


class Copier:
    def __init__(self, flaw: str, is_flawed: bool) -> None:
        self.api: Any = client.CoreV1Api()
        self.namespace = os.environ["NAMESPACE"]
        self.generates_names = flaw == "second-child"
        self.flaw = flaw if is_flawed else ""
        self.made: set[str] = set()

    def run(self) -> None:
        while True:
            try:
                listed = self.api.list_namespaced_config_map(self.namespace)
                for original in listed.items:
                    if (original.metadata.labels or {}).get("copy") == "yes":
                        self.reconcile(original, listed.items)
                self.await_change(listed.metadata.resource_version)
            except (ApiException, HTTPError) as error:
                log.warning("pausing after %s", type(error).__name__)
                time.sleep(PAUSE_SECONDS)

    def await_change(self, version: str) -> None:
        events = watch.Watch().stream(
            self.api.list_namespaced_config_map, self.namespace, resource_version=version, timeout_seconds=300
        )
        if next(events, None) is None:
            time.sleep(PAUSE_SECONDS)
        events.close()

    def reconcile(self, original: Any, everything: list[Any]) -> None:
        name = original.metadata.name
        copies = [item for item in everything if (item.metadata.labels or {}).get("copy-of") == name]
        # Flaw: only an answer shows that the copy was made, so one whose answer was lost is made again.
        is_missing = name not in self.made if self.flaw == "second-child" else not copies
        if is_missing:
            self.create(original)
        for copy in copies:
            if copy.data != original.data:
                self.update(copy, original)

    def create(self, original: Any) -> None:
        name = original.metadata.name
        naming = {"generateName": f"{name}-copy-"} if self.generates_names else {"name": f"{name}-copy"}
        # No two runs have the same token, which a comparison of states has to bear.
        metadata = {**naming, "labels": {"copy-of": name}, "annotations": {"token": secrets.token_hex()}}
        self.api.create_namespaced_config_map(self.namespace, {"metadata": metadata, "data": original.data})
        self.made.add(name)

    def update(self, copy: Any, original: Any) -> None:
        copy.data = original.data
        try:
            self.api.replace_namespaced_config_map(copy.metadata.name, self.namespace, copy)
        except ApiException as error:
            if self.flaw != "recreate" or error.status != CONFLICT:
                raise
            # Flaw: the end looks the same, but whatever belonged to the old object is lost.
            self.api.delete_namespaced_config_map(copy.metadata.name, self.namespace)
            self.create(original)


def main() -> None:
    match sys.argv[1:]:
        case [("second-child" | "recreate") as flaw, ("flawed" | "mended") as twin]:
            config.load_kube_config()
            Copier(flaw, twin == "flawed").run()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
