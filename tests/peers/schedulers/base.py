"""What the measures need of a scheduler."""

import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from ..records import TrialError
from ..usage import Process, processes
from ..waiting import wait_for

LOOPBACK = "127.0.0.1"
TASK_MIB = 64


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class Scheduler(ABC):
    """One server, one worker and one client, which has one submission at a time."""

    # Its row in the report, in which `{version}` is filled in.
    title: str
    measures: tuple[str, ...] = ("throughput", "latency", "memory")
    throughput_tasks = 2000

    def __init__(self, home: Path) -> None:
        self.home = home
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self.argv: Sequence[str] = ()
        self.count = 0

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def start(self, slots: int) -> None:
        """Spawns `server` and `worker`, and returns when tasks can be submitted."""

    def prepare(self, argv: Sequence[str], count: int) -> None:
        """Describes the next submission, of one-slot tasks. This is not timed."""
        self.argv, self.count = argv, count

    @abstractmethod
    def submit(self) -> None: ...

    @abstractmethod
    def succeeded(self) -> bool:
        """Whether all of the submission's tasks have. Raises if one has failed."""

    def finish(self) -> None:
        wait_for("end of the tasks", self.succeeded)

    def run(self, argv: Sequence[str], count: int) -> None:
        self.prepare(argv, count)
        self.submit()
        self.finish()

    def server(self) -> list[Process]:
        return [self._process("server")]

    def worker(self) -> list[Process]:
        return [self._process("worker")]

    def is_client(self, process: Process) -> bool:
        return "client" in self.children and process.pid == self.children["client"].pid

    def _process(self, name: str) -> Process:
        for process in processes():
            if process.pid == self.children[name].pid:
                return process
        raise TrialError(f"the {name} exited")

    def spawn(self, name: str, *argv: str | Path) -> None:
        with open(self.home / f"{name}.log", "ab") as log:
            self.children[name] = subprocess.Popen(
                argv, stdout=log, stderr=log, start_new_session=True
            )

    def await_ready(self, name: str, ready: Callable[[], object]) -> None:
        def probe() -> object:
            if self.children[name].poll() is not None:
                raise TrialError(f"the {name} exited")
            return ready()

        wait_for(f"ready {name}", probe)

    def client_succeeded(self) -> bool:
        """For a client that is spawned for each submission, and exits when its tasks have ended."""
        if status := self.children["client"].poll():
            raise TrialError(f"the client exited with {status}")
        return status is not None
