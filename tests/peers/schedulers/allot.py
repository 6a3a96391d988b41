"""Allot with its default settings, durable storage included."""

import json
import select
import subprocess

from ..records import TrialError
from ..usage import Process, processes
from ..waiting import output_of, wait_for
from .base import LOOPBACK, TASK_MIB, Scheduler, is_listening

PORT = 5050
MASTER = f"{LOOPBACK}:{PORT}"


class Allot(Scheduler):
    """Driven by tests/examples/submit.rs, a client of the SDK that stays connected."""

    title = "Allot, cgroups"
    isolation = "cgroups"

    def version(self) -> str:
        return output_of("allot", "--version").split()[1]

    def start(self, slots: int) -> None:
        self.spawn("server", "allot-master", f"--data-dir={self.home}/server", f"--listen={MASTER}")
        self.await_ready("server", lambda: is_listening(PORT))
        self.spawn(
            "worker",
            "allot-agent",
            f"--data-dir={self.home}/worker",
            f"--master={MASTER}",
            f"--resources=cpus:{slots};mem:{slots * TASK_MIB}MiB",
            f"--isolation={self.isolation}",
        )
        agents = ("allot", "agents", "--json", f"--master={MASTER}")
        self.await_ready("worker", lambda: json.loads(output_of(*agents)))
        self.connect()

    def connect(self) -> None:
        client = subprocess.Popen(
            ("submit", MASTER), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        assert client.stdin and client.stdout
        self.children["client"] = client
        self._requests, self._answers = client.stdin, client.stdout
        wait_for("connected client", lambda: self._has_said("ready"))

    def _has_said(self, expected: str) -> bool:
        if not select.select([self._answers], [], [], 0)[0]:
            return False
        answer = self._answers.readline().decode().strip()
        if answer != expected:
            raise TrialError(f"the client said {answer!r}, not {expected!r}")
        return True

    def submit(self) -> None:
        request = json.dumps({"command": self.argv, "count": self.count})
        self._requests.write(f"{request}\n".encode())

    def succeeded(self) -> bool:
        return self._has_said(f"succeeded {self.count}")

    def worker(self) -> list[Process]:
        supervisors = [p for p in processes() if p.argv[0].endswith("allot-supervisor")]
        if not supervisors:
            raise TrialError("the agent has no supervisor")
        return super().worker() + supervisors


class AllotWithoutIsolation(Allot):
    title = "Allot, `--isolation none`"
    isolation = "none"


class AllotRun(Allot):
    """The command that users type. It also connects, and fetches each task's output."""

    title = "Allot, cgroups, through `allot run`"
    measures = ("throughput",)

    def connect(self) -> None:
        pass

    def submit(self) -> None:
        options = (f"--master={MASTER}", f"-n{self.count}", f"--mem={TASK_MIB}MiB")
        self.spawn("client", "allot", "run", *options, "--", *self.argv)

    def succeeded(self) -> bool:
        return self.client_succeeded()
