"""The CPU time and memory that a trial uses, as seen from within it."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from .cgroups import mount_of


class Seconds(NamedTuple):
    wall: float
    # CPU time of all in the trial's cgroups, and of the rest of the machine.
    own: float
    others: float


class CpuMeter:
    def __init__(self) -> None:
        self._usage = Path(f"{mount_of('cpuacct')}/cpuacct.usage")
        self._start = self._sample()

    def _sample(self) -> Seconds:
        user, nice, system, _, _, irq, softirq = map(
            int, Path("/proc/stat").read_text().split()[1:8]
        )
        busy = (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
        own = int(self._usage.read_text()) / 1e9
        return Seconds(time.monotonic(), own, busy - own)

    def read(self) -> Seconds:
        """Since the meter was made. /proc/stat counts in ticks, hence the floor of 0."""
        pairs = zip(self._sample(), self._start, strict=True)
        return Seconds(*(max(0.0, now - then) for now, then in pairs))


@dataclass(frozen=True)
class Process:
    pid: int
    argv: tuple[str, ...]

    def kib(self, field: Literal["Rss", "Pss", "Pss_Anon"]) -> int:
        """0 once the process has exited."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            rollup = Path(f"/proc/{self.pid}/smaps_rollup").read_text()
            return int(re.findall(rf"^{field}:\s+(\d+)", rollup, re.MULTILINE)[0])
        return 0


def processes() -> list[Process]:
    """The live processes of the trial, without the two that run it."""
    found = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            command = Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0")
            if command and pid not in (1, os.getpid()):
                found.append(Process(pid, tuple(command.split("\0"))))
    return found
