"""Runs the shell blocks of docs/kubeadm.md."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

from common import TIMEOUT

PAGE = Path(__file__).parents[2] / "docs/kubeadm.md"


class Guide:
    def __init__(self, site: dict[str, object], log: Path) -> None:
        """`site` replaces the page's first block, and must set the same variables."""
        intro, *sections = re.split(r"^## ", PAGE.read_text(), flags=re.MULTILINE)
        values, *helpers = blocks(intro)
        assert re.findall(r"^(\w+)=", values, re.MULTILINE) == list(site), "the guide has other variables"
        self.preamble = "".join([*(f"{name}={value}\n" for name, value in site.items()), *helpers])
        self.sections = {section.partition("\n")[0]: blocks(section) for section in sections}
        self.not_run = {block for section in self.sections.values() for block in section}
        self.log = log

    def run(self, heading: str, part: slice = slice(None)) -> None:
        """Runs a section's blocks in a new shell."""
        chosen = self.sections[heading][part]
        self.not_run -= set(chosen)
        began = time.monotonic()
        with self.log.open("w") as log:
            command = ["bash", "-euo", "pipefail", "-c", "".join([self.preamble, *chosen])]
            shell = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        try:
            assert shell.wait(2 * TIMEOUT) == 0, f'a command under "{heading}" failed'
        finally:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGKILL)
        print(f"test-guide: {heading}: {time.monotonic() - began:.0f} s", flush=True)


def blocks(markdown: str) -> list[str]:
    found = re.findall(r"^```(\w*)\n(.*?)^```$", markdown, re.MULTILINE | re.DOTALL)
    assert all(language == "sh" for language, _ in found), "the guide has a block that the test cannot run"
    return [text for _, text in found]
