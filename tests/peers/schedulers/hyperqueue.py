"""HyperQueue's Python package: its embedded server and worker, each in a process of its own."""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from ..records import TrialError
from .base import Scheduler

# A LocalCluster's worker joins the server that the link `hq-current` in its directory names. So
# the worker's process points that link at the other's, and leaves its own server idle.
DAEMON = """
import os, signal, sys
from hyperqueue.cluster import LocalCluster, WorkerConfig
directory, server, slots = sys.argv[1:]
cluster = LocalCluster(directory)
if directory != server:
    os.remove(directory + "/hq-current")
    os.symlink(os.path.realpath(server + "/hq-current"), directory + "/hq-current")
    cluster.start_worker(WorkerConfig(cores=int(slots)))
open(directory + "/ready", "w").close()
signal.pause()
"""


class _Seen(Exception):
    """Ends the package's wait after its first look."""


class HyperQueue(Scheduler):
    title = "HyperQueue {version}, no cgroups, no journal"

    def version(self) -> str:
        return importlib.metadata.version("hyperqueue")

    def start(self, slots: int) -> None:
        server = self.home / "server"
        for role in ("server", "worker"):
            self.spawn(role, sys.executable, "-c", DAEMON, self.home / role, server, str(slots))
            self.await_ready(role, (self.home / role / "ready").exists)
        # Imported here, so that the other trials and the type check need not have it.
        self._package = importlib.import_module("hyperqueue")
        self._client = self._package.Client(server)

    def prepare(self, argv: Sequence[str], count: int) -> None:
        super().prepare(argv, count)
        self._description = self._package.Job(default_workdir=self.home)
        for _ in range(count):
            self._description.program(list(argv), stdout=None, stderr=None)

    def submit(self) -> None:
        self._job = self._client.submit(self._description).id

    def succeeded(self) -> bool:
        # The package's only call for a job's status waits for its end, and looks once a second.
        def leave(statuses: dict[int, dict[str, int]]) -> None:
            raise _Seen(statuses[self._job])

        try:
            self._client.connection.wait_for_jobs([self._job], leave)
        except _Seen as seen:
            status: dict[str, int] = seen.args[0]
            if status["failed"]:
                raise TrialError(f"tasks failed: {status}") from None
            return status["finished"] == self.count
        raise TrialError("the server gave no status")
