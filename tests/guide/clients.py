"""The cluster's clients. Each reads its kubeconfig once, so the guide cannot redirect it."""

import base64
import http.client
import json
import socket
import ssl
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from common import TIMEOUT, TOOLS, reachable, run

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


class Api:
    """A client with a kubeconfig's CA and certificate. `address` replaces its server."""

    def __init__(self, kubeconfig: Path, address: str | None = None) -> None:
        config = json.loads(run(TOOLS / "kubectl", "--kubeconfig", kubeconfig, "config", "view", "--raw", "-o=json"))
        cluster = config["clusters"][0]["cluster"]
        user = config["users"][0]["user"]
        self.address = address or urlsplit(cluster["server"]).hostname
        self.server_name = "kubernetes" if address else self.address
        self.ca = base64.b64decode(cluster["certificate-authority-data"]).decode()
        self.tls = ssl.create_default_context(cadata=self.ca)
        pem = kubeconfig.with_suffix(".pem")
        pem.write_bytes(base64.b64decode(user["client-certificate-data"]) + base64.b64decode(user["client-key-data"]))
        self.tls.load_cert_chain(pem)
        self.headers: dict[str, str] = {}

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Raises OSError unless the request succeeds."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type, **self.headers}
        plain = socket.create_connection((self.address, 6443), TIMEOUT)
        connection = http.client.HTTPConnection(str(self.server_name), 6443)
        try:
            connection.sock = self.tls.wrap_socket(plain, server_hostname=self.server_name)
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        except http.client.HTTPException as error:
            raise OSError(f"{method} {path}: {error!r}") from error
        finally:
            connection.close()
        if response.status >= 300:
            raise OSError(f"{method} {path}: {response.status} {text}")
        return json.loads(text)

    def names(self, path: str) -> set[str]:
        return {item["metadata"]["name"] for item in self.call("GET", path)["items"]}


def service_endpoints(admin: Api) -> list[str]:
    """Where kube-proxy would send a Pod's connection to the Service `kubernetes`."""
    found = admin.call("GET", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes")
    return [reachable(endpoint["addresses"][0]) for endpoint in found["endpoints"] or []]


def pod_api(kubeconfig: Path) -> Api:
    """A client like a Pod's: it has a token that is bound to a Pod, and calls the Service `kubernetes`."""
    api = Api(kubeconfig)
    pod = {"metadata": {"name": "writer"}, "spec": {"containers": [{"name": "writer", "image": "writer"}]}}
    api.call("POST", "/api/v1/namespaces/default/pods", pod)
    request = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": "writer"}}}
    token = api.call("POST", "/api/v1/namespaces/default/serviceaccounts/default/token", request)["status"]["token"]
    service = api.call("GET", "/api/v1/namespaces/default/services/kubernetes")
    [api.address] = service_endpoints(api)
    api.server_name = service["spec"]["clusterIP"]
    api.tls = ssl.create_default_context(cadata=api.ca)
    api.headers = {"Authorization": f"Bearer {token}"}
    return api


class Loop:
    """Repeats a write until `stop` is set. Each attempt has a number."""

    def __init__(self, write: Callable[[int], object], interval: float, stop: threading.Event) -> None:
        self.acknowledged: list[int] = []
        self.failures: list[str] = []
        threading.Thread(target=self.repeat, args=(write, interval, stop), daemon=True).start()

    def repeat(self, write: Callable[[int], object], interval: float, stop: threading.Event) -> None:
        number = 0
        while not stop.wait(interval):
            number += 1
            try:
                write(number)
                self.acknowledged.append(number)
            except OSError as error:
                self.failures.append(str(error))


def writer(api: Api, stop: threading.Event) -> Loop:
    """Creates the ConfigMap write-N for each attempt."""
    return Loop(lambda number: api.call("POST", CONFIG_MAPS, {"metadata": {"name": f"write-{number}"}}), 0.2, stop)


def node(api: Api, name: str, stop: threading.Event) -> Loop:
    """Registers a ready Node, and renews its Lease."""
    status = {"capacity": {"pods": "100"}, "conditions": [{"type": "Ready", "status": "True"}]}
    api.call("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
    leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
    api.call("POST", leases, {"metadata": {"name": name}, "spec": {"holderIdentity": name, "leaseDurationSeconds": 40}})

    def renew(_: int) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        api.call("PATCH", f"{leases}/{name}", {"spec": {"renewTime": now}})
        api.call("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})

    return Loop(renew, 1, stop)
