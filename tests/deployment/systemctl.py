"""Stands in for systemctl on a machine that has no systemd, and takes its orders from the units.

It honours ExecStart, Type=notify, User, StateDirectory, UMask, Requires and KillMode, and gives
each unit its cgroups. It restarts nothing that fails, and applies no sandboxing.
"""

import configparser
import contextlib
import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

RUN = Path("/run/units")
PATIENCE = 60


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


class Unit:
    def __init__(self, name: str) -> None:
        self.name = name.removesuffix(".service") + ".service"
        # A unit may repeat a key.
        self.file = configparser.ConfigParser(interpolation=None, delimiters="=", strict=False)
        text = Path("/usr/lib/systemd/system", self.name).read_text()
        self.file.read_string(text.replace("\\\n", " "))
        self.service = self.file["Service"]
        self.pid_file, self.log = RUN / f"{self.name}.pid", RUN / f"{self.name}.log"
        self.cgroups = [h / "system.slice" / self.name for h in Path("/sys/fs/cgroup").iterdir()]

    def pid(self) -> int | None:
        pid = int(self.pid_file.read_text()) if self.pid_file.exists() else None
        return pid if pid and is_alive(pid) else None

    def start(self) -> None:
        if self.pid():
            return
        for name in self.file["Unit"].get("Requires", "").split():
            Unit(name).start()
        user = pwd.getpwnam(self.service.get("User", "root"))
        if state := self.service.get("StateDirectory"):
            path = Path("/var/lib", state)
            path.mkdir(exist_ok=True)
            path.chmod(int(self.service.get("StateDirectoryMode", "755"), 8))
            shutil.chown(path, user.pw_uid, user.pw_gid)
        for cgroup in self.cgroups:
            cgroup.mkdir(parents=True, exist_ok=True)

        def enter() -> None:
            for cgroup in self.cgroups:
                (cgroup / "cgroup.procs").write_text("0")
            os.setgroups([])
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)

        address = RUN / f"{self.name}.notify"
        address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify, self.log.open("a") as log:
            notify.bind(str(address))
            address.chmod(0o777)
            notify.settimeout(0.1)
            main = subprocess.Popen(
                shlex.split(self.service["ExecStart"].removeprefix("-")),
                env={"PATH": os.defpath, "NOTIFY_SOCKET": str(address)},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                umask=int(self.service.get("UMask", "22"), 8),
                start_new_session=True,
                preexec_fn=enter,
            )
            self.pid_file.write_text(str(main.pid))
            deadline = time.monotonic() + PATIENCE
            while self.service["Type"] == "notify":
                with contextlib.suppress(TimeoutError):
                    if b"READY=1" in notify.recv(4096).splitlines():
                        break
                if main.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{self.name} did not get ready:\n{self.log.read_text()}")

    def stop(self) -> None:
        pids = [pid] if (pid := self.pid()) else []
        if self.service.get("KillMode") != "process":
            lists = (file for cgroup in self.cgroups for file in cgroup.rglob("cgroup.procs"))
            pids = list({int(pid) for file in lists for pid in file.read_text().split()})
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + PATIENCE
        while any(map(is_alive, pids)):
            if time.monotonic() > deadline:
                sys.exit(f"{self.name} did not stop on SIGTERM")
            time.sleep(0.02)


def main() -> None:
    RUN.mkdir(exist_ok=True)
    verb, *names = (word for word in sys.argv[1:] if not word.startswith("--"))
    if verb == "is-system-running":
        print("running")
    for unit in map(Unit, names):
        match verb:
            case "enable" | "disable" if "--now" not in sys.argv:
                pass
            case "enable" | "start":
                unit.start()
            case "disable" | "stop":
                unit.stop()
            case "restart" | "try-restart":
                if verb == "restart" or unit.pid():
                    unit.stop()
                    unit.start()
            case "is-active":
                if not unit.pid():
                    sys.exit(3)
            case _:
                sys.exit(f"this stand-in for systemctl cannot {verb}")


if __name__ == "__main__":
    main()
