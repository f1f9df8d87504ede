"""Addresses, commands and waiting, for the other modules."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOOLS = Path(os.environ["GUIDE_TOOLS"])
TIMEOUT = 240
# Each run has its own loopback network, so the guide's ports are free. kubeadm.py inherits the choice.
NETWORK = os.environ.setdefault("GUIDE_NETWORK", f"127.{64 + (os.getpid() >> 8) % 128}.{os.getpid() % 256}.")
# kubeadm and the API server refuse to advertise a loopback address, so they are given its twin in this range, which is
# reserved for documentation. Nothing listens there, and nothing dials it.
ADVERTISED = "198.51.100."


def advertised(text: str) -> str:
    return text.replace(NETWORK, ADVERTISED)


def reachable(text: str) -> str:
    return text.replace(ADVERTISED, NETWORK)


def own_localhost(address: str) -> str:
    """What stands for 127.0.0.1 on the machine with this address, since both machines use the same ports there."""
    return address + "1"


def run(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=TIMEOUT).stdout


def read_yaml(path: Path) -> list[Any]:
    """The Kubernetes objects in a file."""
    local = ["--kubeconfig", os.devnull, "--local", "--type=merge", "--patch={}"]
    lines = run(TOOLS / "kubectl", "patch", *local, "-f", path, "-o", 'jsonpath={@}{"\\n"}')
    return [json.loads(line) for line in lines.splitlines()]


def wait_for(what: str, condition: Callable[[], object]) -> None:
    """An OSError counts as "not yet"."""
    deadline = time.monotonic() + TIMEOUT
    error = None
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except OSError as raised:
            error = raised
        time.sleep(0.2)
    raise AssertionError(f"timed out waiting for {what}") from error
