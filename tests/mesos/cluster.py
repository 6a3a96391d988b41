"""One master and one agent on free loopback ports, from the programs on the PATH."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# Only a test that fails waits this long.
DEADLINE = 180
HERE = Path(__file__).parent


def wait_for(what: str, probe: Callable[[], T | None]) -> T:
    end = time.monotonic() + DEADLINE
    while not (found := probe()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.1)
    return found


def scalar(name: str, value: float) -> dict[str, Any]:
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}}


class Cluster:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.address = "127.0.0.1:0"
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        self.restart_master()
        self.spawn(
            "agent",
            "registered with the master",
            f"--master={self.address}",
            "--hostname=localhost",
            "--mesos-listen=127.0.0.1:0",
            "--isolation=none",
            "--resources=cpus:4;mem:4GiB;disk:4GiB;ports:[31000-31099]",
            *(["--task-users=root"] if os.geteuid() == 0 else []),
        )

    def restart_master(self) -> None:
        """After a kill -9, if it is running."""
        if old := self.daemons.get("master"):
            old.kill()
            old.wait()
        ready = self.spawn("master", r"listening on (127\S+\d)", f"--listen={self.address}")
        self.address = ready[1]

    def spawn(self, name: str, ready: str, *flags: str) -> re.Match[str]:
        log = self.root / f"{name}.log"
        command = [f"allot-{name}", f"--data-dir={self.root / name}", *flags]
        with log.open("w") as out:
            daemon = self.daemons[name] = subprocess.Popen(command, stdout=out, stderr=out)

        def is_ready() -> re.Match[str] | None:
            assert daemon.poll() is None, f"the {name} has exited"
            return re.search(ready, log.read_text())

        return wait_for(f"the {name}", is_ready)

    def allot(self, *arguments: str) -> str:
        environment = {**os.environ, "ALLOT_MASTER": self.address}
        command = ["allot", *arguments]
        return subprocess.check_output(command, env=environment, text=True, timeout=DEADLINE)

    def listing(self, *arguments: str) -> list[dict[str, Any]]:
        return json.loads(self.allot(*arguments, "--json"))

    def live_tasks(self) -> int:
        return json.loads(self.allot("status", "--json"))["live_tasks"]

    def stop(self) -> None:
        """Ends the tasks first, since they outlive their agent. Pytest shows what is printed
        only if the test has failed."""
        try:
            for framework in self.listing("frameworks"):
                command = ["allot", "framework", "teardown", framework["id"]]
                # It may have left meanwhile.
                subprocess.run(command, env={**os.environ, "ALLOT_MASTER": self.address})
            wait_for("the tasks to end", lambda: self.live_tasks() == 0)
        finally:
            for daemon in reversed(self.daemons.values()):
                daemon.terminate()
                daemon.wait(DEADLINE)
            for log in [*self.root.glob("*.log"), *self.root.glob("agent/stderr/*")]:
                print(f"--- {log}\n{log.read_text(errors='replace')[-4000:]}")
