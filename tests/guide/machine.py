"""A stand-in for a machine's kubelet and systemd. It runs static Pods and enabled units as plain processes."""

import shlex
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from common import TOOLS, advertised, own_localhost, read_yaml

# A Pod's default terminationGracePeriodSeconds.
GRACE = 30


@dataclass
class Process:
    source: str
    child: subprocess.Popen[bytes]
    started: float
    terminated: float | None = None


class Machine:
    def __init__(self, folder: Path, address: str) -> None:
        self.folder = folder
        self.address = address
        self.manifests = folder / "manifests"
        self.units = folder / "units"
        self.manifests.mkdir(parents=True)
        self.units.mkdir()
        self.processes: dict[Path, Process] = {}
        self.is_off = threading.Event()
        self.thread = threading.Thread()

    def power_on(self) -> None:
        self.is_off.clear()
        self.thread = threading.Thread(target=self.supervise)
        self.thread.start()

    def power_off(self) -> None:
        self.is_off.set()
        if self.thread.is_alive():
            self.thread.join()
        for process in self.processes.values():
            process.child.kill()
            process.child.wait()
        self.processes.clear()

    def running(self) -> dict[str, int]:
        """The process IDs, by the name of the manifest or unit."""
        processes = self.processes.copy().items()
        return {path.stem: process.child.pid for path, process in processes if process.child.poll() is None}

    def supervise(self) -> None:
        while not self.is_off.wait(0.1):
            for path in {*self.manifests.glob("*.yaml"), *self.units.glob("*.enabled"), *self.processes}:
                self.reconcile(path)

    def reconcile(self, path: Path) -> None:
        try:
            source = path.read_text()
        except FileNotFoundError:
            source = None
        process = self.processes.get(path)
        now = time.monotonic()
        if process is None:
            if source is not None:
                self.start(path, source)
        elif process.child.poll() is not None:
            if now > process.started + 1:
                del self.processes[path]
        elif process.terminated is not None:
            if now > process.terminated + GRACE:
                process.child.kill()
        elif source != process.source:
            process.child.terminate()
            process.terminated = now

    def start(self, path: Path, source: str) -> None:
        if path.parent == self.units:
            command = shlex.split(source.partition("ExecStart=")[2].splitlines()[0])
        else:
            command = self.pod_command(path)
        with (self.folder / f"{path.stem}.log").open("a") as log:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.units)
        self.processes[path] = Process(source, child, time.monotonic())
        (self.units / f"{path.stem}.pid").write_text(str(child.pid))

    def pod_command(self, manifest: Path) -> list[str]:
        """The Pod's command, confined to this machine's folder and addresses."""
        program, *flags = read_yaml(manifest)[0]["spec"]["containers"][0]["command"]
        # These replace defaults. A flag in the manifest comes later, and wins.
        defaults = {
            # A machine is only switched off by killing its processes, and flushing would slow the tests beside this one.
            "etcd": ["--unsafe-no-fsync"],
            "kube-apiserver": [f"--bind-address={self.address}"],
            "kube-controller-manager": [f"--flex-volume-plugin-dir={self.folder}/flex"],
        }
        command = [str(TOOLS / program), *defaults.get(program, [])]
        for flag in flags:
            flag = flag.replace("=/etc/kubernetes", f"={self.folder}").replace("=/var/lib", f"={self.folder}")
            flag = flag.replace("127.0.0.1", own_localhost(self.address))
            command.append(advertised(flag) if flag.startswith("--advertise-address=") else flag)
        return command
