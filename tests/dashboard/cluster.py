"""Real daemons on free loopback ports, from the programs on the PATH, and shared steps."""

import json
import os
import re
import socket
import subprocess
import time
import tomllib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from playwright.sync_api import Cookie, Page, ViewportSize

T = TypeVar("T")

# In seconds. Only a test that fails waits this long.
DEADLINE = 60
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
# `.ci/dashboard` resolves these to loopback.
HOSTS = ["m1.test", "m2.test", "m3.test"]
PHONE: ViewportSize = {"width": 360, "height": 740}


def sign_in(page: Page, token: str) -> None:
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def session_cookie(page: Page) -> Cookie:
    """The one for the host that the page is on."""
    return next(it for it in page.context.cookies(page.url) if it["name"] == "__Host-allot")


def fits_a_phone(page: Page) -> bool:
    page.set_viewport_size(PHONE)
    return bool(page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"])


def wait_for(what: str, probe: Callable[[], T | None]) -> T:
    end = time.monotonic() + DEADLINE
    while not (found := probe()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, root: Path, credentials: Path) -> None:
        self.root = root
        self.credentials = credentials
        self.address = "127.0.0.1:0"
        self.scheme = "http"
        self.flags: list[str] = []
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.environment = dict(os.environ)

    def url(self, page: str = "") -> str:
        return f"{self.scheme}://{self.address}/ui/{page}"

    def secure(self) -> None:
        """Before the master starts. From then on, commands are an admin's."""
        admin = tomllib.loads((self.credentials / "admin.toml").read_text())
        self.environment["ALLOT_TOKEN"] = admin["token"]
        self.scheme, self.flags = "https", [f"--credentials={self.credentials / '127.0.0.1'}"]

    def token(self, name: str, kind: str) -> str:
        return self.allot("token", "create", name, f"--kind={kind}")

    def start_group(self) -> list[str]:
        """Starts a secured master on each of HOSTS. Each process is named by its address."""
        self.secure()
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in HOSTS]
            ports = {host: it.getsockname()[1] for host, it in zip(HOSTS, sockets, strict=True)}
        members = [f"{host}:{port}" for host, port in ports.items()]
        self.environment["ALLOT_MASTER"] = ",".join(members)
        for member in members:
            self.start_member(member)
        return members

    def start_member(self, member: str) -> None:
        host, port = member.split(":")
        self.spawn(
            member,
            "listening on",
            "allot-master",
            f"--data-dir={self.root / host}",
            f"--listen=127.0.0.1:{port}",
            f"--advertise={member}",
            f"--peers={self.environment['ALLOT_MASTER']}",
            f"--credentials={self.credentials / host}",
        )

    def start_master(self) -> None:
        flags = [f"--data-dir={self.root / 'master'}", f"--listen={self.address}", *self.flags]
        ready = self.spawn("master", r"listening on (127\S+\d)", "allot-master", *flags)
        self.address = self.environment["ALLOT_MASTER"] = ready[1]

    def start_agent(
        self, name: str, *flags: str, token: str = "", resources: str = "cpus:4;mem:4GiB"
    ) -> None:
        self.spawn(
            name,
            "registered with the master",
            "allot-agent",
            f"--data-dir={self.root / name}",
            f"--master={self.address}",
            f"--hostname={name}",
            "--isolation=none",
            f"--resources={resources}",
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

    def job(self, name: str, text: str, token: str = "") -> None:
        file = self.root / f"{name}.toml"
        file.write_text(f"name = '{name}'\n{text}")
        self.allot("job", "run", str(file), token=token)

    def allot(self, *arguments: str, token: str = "") -> str:
        command = ["allot", *arguments]
        environment = {**self.environment, **({"ALLOT_TOKEN": token} if token else {})}
        return subprocess.check_output(
            command, env=environment, text=True, timeout=DEADLINE
        ).strip()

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
                    self.allot("job", "stop", "/".join(filter(None, [job["owner"], job["name"]])))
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
