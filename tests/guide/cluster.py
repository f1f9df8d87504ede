"""The live cluster that the guide starts from: a control-plane node, a worker and their clients."""

import shutil
import sys
import threading
from pathlib import Path

from clients import CONFIG_MAPS, Api, Loop, node, pod_api, service_endpoints, writer
from common import TOOLS, reachable, run, wait_for
from machine import Machine

CONFIG = """\
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {address}}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: {version}
# Not the default, so that the destination must get it from the cluster's configuration.
networking: {{serviceSubnet: 10.112.0.0/16}}
# kubeadm picks etcd's flags by this version.
etcd: {{local: {{imageTag: {etcd}-0}}}}
# A new leader takes over sooner. The deadline for a renewal stays at 10 s.
controllerManager: &election
  extraArgs: [{{name: leader-elect-lease-duration, value: 11s}}, {{name: leader-elect-retry-period, value: 500ms}}]
scheduler: *election
"""


def kubeadm(origin: Machine, *arguments: str | Path) -> str:
    return run(sys.executable, Path(__file__).with_name("kubeadm.py"), *arguments, "--config", origin.folder / "init")


def install(origin: Machine, destination: Machine) -> None:
    """Does what `kubeadm init` does on the origin, and `kubeadm join` on the destination."""
    version = run(TOOLS / "kubeadm", "version", "-o", "short").strip()
    etcd = run(TOOLS / "etcd", "--version").split()[2]
    (origin.folder / "init").write_text(CONFIG.format(address=origin.address, version=version, etcd=etcd))
    kubeadm(origin, "init", "phase", "certs", "all")
    kubeadm(origin, "init", "phase", "kubeconfig", "all", "--kubeconfig-dir", origin.folder)
    for kubeconfig in origin.folder.glob("*.conf"):
        kubeconfig.write_text(reachable(kubeconfig.read_text()))
    kubeadm(origin, "init", "phase", "etcd", "local")
    kubeadm(origin, "init", "phase", "control-plane", "all")
    origin.power_on()

    user = ["--client-name", f"system:node:{destination.folder.name}", "--org", "system:nodes"]
    (destination.folder / "kubelet.conf").write_text(kubeadm(origin, "kubeconfig", "user", *user))
    (destination.folder / "pki").mkdir()
    shutil.copy(origin.folder / "pki/ca.crt", destination.folder / "pki")
    destination.power_on()

    super_admin = origin.folder / "super-admin.conf"
    api = Api(super_admin)
    wait_for("the first API server", lambda: service_endpoints(api) and api.names(CONFIG_MAPS))
    kubeadm(origin, "init", "phase", "upload-config", "kubeadm", "--kubeconfig", super_admin)
    bind = (TOOLS / "kubectl", "--kubeconfig", super_admin, "create", "clusterrolebinding")
    run(*bind, "kubeadm:cluster-admins", "--clusterrole=cluster-admin", "--group=kubeadm:cluster-admins")
    run(*bind, "writer", "--clusterrole=system:aggregate-to-edit", "--serviceaccount=default:default")
    wait_for("a service account", lambda: api.names("/api/v1/namespaces/default/serviceaccounts"))


def start_clients(origin: Machine, destination: Machine, stop: threading.Event) -> tuple[Loop, list[Loop]]:
    """Returns a Pod that writes, and the two kubelets."""
    machines = (origin, destination)
    kubelets = [node(Api(machine.folder / "kubelet.conf"), machine.folder.name, stop) for machine in machines]
    return writer(pod_api(origin.folder / "admin.conf"), stop), kubelets
