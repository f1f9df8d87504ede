"""Takes a live cluster through docs/kubeadm.md, and checks each section's claims. Run it with scripts/test-guide."""

import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from clients import CONFIG_MAPS, Api, service_endpoints
from cluster import install, start_clients
from common import NETWORK, TOOLS, own_localhost, read_yaml, run, wait_for
from guide import Guide
from machine import Machine

SERVERS = {"etcd", "kube-apiserver"}
CONTROLLERS = {"kube-controller-manager", "kube-scheduler"}
CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
FIRST, REST = slice(1), slice(1, None)


class Test:
    def __init__(self, origin: Machine, destination: Machine, stop: threading.Event) -> None:
        self.origin = origin
        self.destination = destination
        site = {
            "OLD": origin.address,
            "NEW": destination.address,
            "LOCAL": own_localhost(origin.address),
            "OLD_NODE": origin.folder.name,
            "NEW_NODE": destination.folder.name,
            "OLD_DIR": origin.folder,
            "NEW_DIR": destination.folder,
            "UNITS": origin.units,
        }
        self.guide = Guide(site, origin.folder.with_name("guide.log"))
        install(origin, destination)
        self.admin = Api(origin.folder / "admin.conf")
        self.writer, self.kubelets = start_clients(origin, destination, stop)
        self.admin.call("PATCH", "/api/v1/nodes/cp-old", {"metadata": {"labels": {CONTROL_PLANE: ""}}})
        super_admin = origin.folder / "super-admin.conf"
        self.shards = {"a": Api(super_admin, str(site["LOCAL"])), "b": Api(super_admin, destination.address)}
        self.given_up: set[int] = set()
        self.deployments = 0

    def run(self) -> None:
        kubeconfigs = {path: path.read_text() for path in self.origin.folder.parent.glob("*/*.conf")}
        self.adopt()
        self.set_up_destination()
        self.check_all_use_gate()
        self.guide.run("Move", FIRST)
        assert not self.shards["b"].names(CONFIG_MAPS), "the dry run has copied objects"
        processes = self.origin.running()
        self.move("Move", REST, to="b", sealed="a")
        self.check_reconciled_by(self.origin)
        assert self.origin.running() == processes, "the move has restarted a process"
        self.guide.run("Hand over the controllers")
        self.check_reconciled_by(self.destination)
        self.move("Move back", FIRST, to="a", sealed="b")
        self.check_reconciled_by(self.destination)
        self.move("Move", REST, to="b", sealed="a")
        self.lose_destination()
        self.guide.run("Hand over the controllers")
        self.move("Move", REST, to="b", sealed="a")
        self.retire()
        assert all(path.read_text() == text for path, text in kubeconfigs.items()), "a kubeconfig has changed"
        assert not self.guide.not_run, f"blocks were not run: {self.guide.not_run}"

    def adopt(self) -> None:
        self.check_reconciled_by(self.origin)
        self.guide.run("Put the gate in front")
        self.check_served_by("a")
        container = read_yaml(self.origin.manifests / "kube-apiserver.yaml")[0]["spec"]["containers"][0]
        probed = {value["httpGet"]["host"] for key, value in container.items() if key.endswith("Probe")}
        assert probed == {self.shards["a"].address}, f"the API server's probes go to {probed}"

    def set_up_destination(self) -> None:
        self.guide.run("Set up the destination")
        assert self.destination.running().keys() == SERVERS
        for shard in self.shards:
            mover = Api(self.origin.folder / f"mover-{shard}.conf", self.shards[shard].address)
            assert "403" in refusal(mover), "the mover's user may write"
            run("kubectl", "--kubeconfig", self.origin.folder / f"mover-{shard}.conf", "get", "--raw", "/metrics")

    def check_all_use_gate(self) -> None:
        self.check_reconciled_by(self.origin)
        clients = self.shardgate("clients", "default", "-o", "json")
        users = ["kube-controller-manager", "kube-scheduler", "node:cp-old", "serviceaccount:default:default"]
        for user in users:
            assert f'"system:{user}"' in clients, f"the gate has not seen {user}"

    def move(self, heading: str, part: slice, to: str, sealed: str) -> None:
        failures = len(self.writer.failures)
        self.guide.run(heading, part)
        self.check_served_by(to)
        assert not self.writer.failures[failures:], f"writes failed: {self.writer.failures[failures:]}"
        self.check_sealed(sealed)
        self.shardgate("status", "--check")

    def lose_destination(self) -> None:
        copied = self.shards["a"].names(CONFIG_MAPS)
        self.destination.power_off()
        failures = len(self.writer.failures)
        wait_for("a write to fail", lambda: len(self.writer.failures) > failures)
        self.given_up = {number for number in self.writer.acknowledged if f"write-{number}" not in copied}
        assert self.given_up, "nothing was written since the move"
        self.guide.run("If the destination is lost", FIRST)
        self.check_served_by("a")
        self.check_reconciled_by(self.origin)
        self.destination.power_on()
        self.guide.run("If the destination is lost", REST)
        self.check_sealed("b")

    def retire(self) -> None:
        self.guide.run("Retire the origin", FIRST)
        assert not self.shards["a"].names(CONFIG_MAPS), "the origin still has its copy"
        self.check_sealed("a")
        self.guide.run("Retire the origin", REST)
        wait_for("the origin's servers to stop", lambda: self.origin.running().keys() == {"shardgate"})
        self.check_served_by("b")
        self.check_reconciled_by(self.destination)
        assert self.admin.names(f"/api/v1/nodes?labelSelector={CONTROL_PLANE}") == {"cp-new"}
        self.origin.power_off()
        self.origin.power_on()
        self.check_served_by("b")
        self.shardgate("status", "--check")

    def check_served_by(self, shard: str) -> None:
        """Each client goes on writing, the shard has every acknowledged write, and Pods are led to the gate."""
        loops = [self.writer, *self.kubelets]
        before = {loop: len(loop.acknowledged) for loop in loops}
        wait_for("each client to write", lambda: all(len(loop.acknowledged) > before[loop] + 1 for loop in loops))
        expected = {f"write-{number}" for number in set(self.writer.acknowledged) - self.given_up}
        lost = expected - self.shards[shard].names(CONFIG_MAPS)
        assert not lost, f"shard {shard} lacks acknowledged writes: {sorted(lost)}"
        wait_for("the Service kubernetes to have an endpoint", lambda: service_endpoints(self.admin))
        assert service_endpoints(self.admin) == [self.origin.address], "Pods are led past the gate"

    def check_reconciled_by(self, machine: Machine) -> None:
        """A new Deployment gets a scheduled Pod while only this machine runs controllers."""
        other = self.destination if machine is self.origin else self.origin
        wait_for("the other machine's controllers to stop", lambda: not CONTROLLERS & other.running().keys())
        self.deployments += 1
        name = f"web-{self.deployments}"
        run("kubectl", "--kubeconfig", self.origin.folder / "admin.conf", "create", "deployment", name, "--image=web")
        scheduled = f"/api/v1/namespaces/default/pods?labelSelector=app={name}&fieldSelector=spec.nodeName!="
        wait_for(f"a scheduled Pod of {name}", lambda: self.admin.names(scheduled))

    def check_sealed(self, shard: str) -> None:
        assert "cluster-has-moved.shardgate.io" in refusal(self.shards[shard]), f"shard {shard} is not sealed"

    def shardgate(self, *arguments: str) -> str:
        return run("shardgate", *arguments, "--config", self.origin.folder / "gate.yaml")


def refusal(api: Api) -> str:
    """The error that a write gets, if any."""
    try:
        api.call("POST", f"{CONFIG_MAPS}?dryRun=All", {"metadata": {"name": "refused"}})
    except OSError as error:
        return str(error)
    return ""


def isolate(root: Path) -> None:
    """Keeps the user's kubeconfig, caches and proxies out of the test."""
    (root / "shardgate").symlink_to(os.environ["GUIDE_BINARY"])
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("KUBE", "ETCD", "SHARDGATE_", "XDG_")):
            del os.environ[name]
    path = f"{root}:{TOOLS}:{os.environ['PATH']}"
    os.environ.update(HOME=str(root), TMPDIR=str(root), KUBECONFIG=os.devnull, PATH=path)


def main(root: Path) -> None:
    isolate(root)
    origin = Machine(root / "cp-old", NETWORK + "1")
    destination = Machine(root / "cp-new", NETWORK + "2")
    stop = threading.Event()
    began = time.monotonic()
    try:
        Test(origin, destination, stop).run()
    except Exception:
        for log in [*sorted(root.glob("*/*.log")), *root.glob("guide.log")]:
            lines = log.read_text().splitlines()[-60 if log.stem == "guide" else -10 :]
            print(f"== {log.relative_to(root)}", *(line[:500] for line in lines), sep="\n", flush=True)
        raise
    finally:
        stop.set()
        origin.power_off()
        destination.power_off()
    print(f"test-guide: passed in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("test-guide: terminated"))
    with tempfile.TemporaryDirectory(prefix="guide-") as directory:
        main(Path(directory))
