"""Real daemons on free loopback ports, from the programs on the PATH."""

import json
import os
import re
import subprocess
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# In seconds. Only a test that fails waits this long.
DEADLINE = 60
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def wait_for(what: str, probe: Callable[[], T | None]) -> T:
    end = time.monotonic() + DEADLINE
    while not (found := probe()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.address = "127.0.0.1:0"
        self.scheme = "http"
        self.flags: list[str] = []
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.environment = dict(os.environ)

    def url(self, page: str = "") -> str:
        return f"{self.scheme}://{self.address}/ui/{page}"

    def secure(self) -> None:
        """Before the master starts. From then on, commands are an admin's."""
        made = self.root / "cluster"
        self.allot("init", str(made), "--masters=127.0.0.1")
        self.environment["ALLOT_TOKEN"] = tomllib.loads((made / "admin.toml").read_text())["token"]
        self.scheme, self.flags = "https", [f"--credentials={made / '127.0.0.1'}"]

    def start_master(self) -> None:
        flags = [f"--data-dir={self.root / 'master'}", f"--listen={self.address}", *self.flags]
        ready = self.spawn("master", r"listening on (127\S+\d)", "allot-master", *flags)
        self.address = self.environment["ALLOT_MASTER"] = ready[1]

    def start_agent(self, name: str, *flags: str, token: str = "") -> None:
        self.spawn(
            name,
            "registered with the master",
            "allot-agent",
            f"--data-dir={self.root / name}",
            f"--master={self.address}",
            f"--hostname={name}",
            "--isolation=none",
            "--resources=cpus:4;mem:4GiB",
            *(["--task-users=root"] if os.geteuid() == 0 else []),
            *flags,
            token=token,
        )

    def spawn(self, name: str, ready: str, *command: str, token: str = "") -> re.Match[str]:
        """Returns once its output matches `ready`."""
        log = self.root / f"{name}.log"
        environment = {**os.environ, **({"ALLOT_TOKEN": token} if token else {})}
        with log.open("w") as out:
            process = subprocess.Popen(command, stdout=out, stderr=out, env=environment)
        self.processes[name] = process

        def is_ready() -> re.Match[str] | None:
            assert process.poll() is None, f"{name} has exited"
            return re.search(ready, log.read_text())

        return wait_for(name, is_ready)

    def run(self, name: str, script: str, *flags: str, token: str = "") -> None:
        """Starts `allot run` in the background, as the framework `name`."""
        command = ["allot", "run", f"--master={self.address}", f"--name={name}", *flags]
        self.spawn(name, "", *command, "--", "sh", "-c", script, token=token)

    def job(self, name: str, text: str) -> None:
        file = self.root / f"{name}.toml"
        file.write_text(f"name = '{name}'\n{text}")
        self.allot("job", "run", str(file))

    def allot(self, *arguments: str) -> str:
        command = ["allot", *arguments]
        output = subprocess.check_output(command, env=self.environment, text=True, timeout=DEADLINE)
        return output.strip()

    def listing(self, *arguments: str) -> Any:  # noqa: ANN401
        return json.loads(self.allot(*arguments, "--json"))

    def task_of(self, framework: str, state: str = "running") -> str:
        """Waits for one, and gives its id."""

        def find() -> str | None:
            tasks = self.listing("tasks", "--framework", framework)
            return next((task["id"] for task in tasks if task["state"] == state), None)

        return wait_for(f"a {state} task of {framework}", find)

    def end(self, name: str) -> None:
        process = self.processes.pop(name)
        process.terminate()
        process.wait(DEADLINE)

    def stop(self) -> None:
        """Ends the tasks first, since they outlive their agent. Pytest shows what is printed
        only if the test has failed."""
        try:
            if "master" in self.processes:
                for job in self.listing("job", "list"):
                    self.allot("job", "stop", job["name"])
                for framework in self.listing("frameworks"):
                    if not framework["name"].startswith("allot."):
                        # It may have left meanwhile.
                        command = ["allot", "framework", "teardown", framework["id"]]
                        subprocess.run(command, env=self.environment)
                wait_for("the tasks to end", lambda: self.listing("status")["live_tasks"] == 0)
        finally:
            for name in reversed(list(self.processes)):
                self.end(name)
            for log in self.root.glob("*.log"):
                print(f"--- {log}\n{log.read_text(errors='replace')[-2000:]}")
