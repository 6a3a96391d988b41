"""Empty machines on a switch, made of namespaces.

Each sees the host's root through an overlay whose changes stay in memory, so a package that is
installed there never reaches the host. `ssh`, `scp`, `sudo` and `systemctl` are stand-ins. The
caller must be process 1 of its own PID, mount and network namespaces, which end with it.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PATIENCE = 120
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/home/operator", "LANG": "C.UTF-8"}
CONTROLLERS = {"cpu", "cpuacct", "memory", "pids", "freezer"}

STAND_INS = {
    "sudo": 'exec "$@"',
    "ssh": """pid=$(cat "/run/machines/$1") && shift &&
exec nsenter -t "$pid" -m -n -u env -i PATH="$PATH" HOME="$HOME" sh -c "cd && $*" """,
    "scp": """exec ssh "${2%%:*}" "cat >${2#*:}" <"$1" """,
    "systemctl": f'exec {shlex.quote(sys.executable)} /run/systemctl.py "$@"',
}


def sh(script: str, *args: object) -> None:
    subprocess.run(["sh", "-ec", script, "sh", *map(str, args)], check=True)


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for this: {what}")
        time.sleep(0.05)


def own_cgroups() -> dict[str, Path]:
    """This process's directory in each hierarchy that an agent uses."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {
        names: Path("/sys/fs/cgroup", names, path.lstrip("/"))
        for _, names, path in lines
        if CONTROLLERS & set(names.split(","))
    }
    if not own:
        sys.exit("error: the machines' cgroups need a host with cgroup v1")
    return own


class Machine:
    def __init__(self, name: str, home: Path, cgroups: dict[str, Path], shared: list[Path]) -> None:
        self.name, root = name, home / "root"
        sh(
            """mkdir -p "$1"; cd "$1"; mkdir root upper work
            mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root; cd root
            mount -t proc proc proc; mount --rbind /dev dev
            for dir in run tmp home sys; do mount -t tmpfs -o mode=755 tmpfs $dir; done
            chmod 1777 tmp
            mkdir -p home/operator run/systemd/system run/machines sys/fs/cgroup
            mount --bind "$1/../machines" run/machines
            # Images for containers forbid starting services, and leave out man pages.
            rm -f usr/sbin/policy-rc.d etc/dpkg/dpkg.cfg.d/* var/lib/man-db/auto-update
            rm -f etc/hosts; cp "$1/../hosts" etc/hosts; cp "$2" run/""",
            home,
            Path(__file__).with_name("systemctl.py"),
        )
        for program, script in STAND_INS.items():
            path = root / "usr/bin" / program
            path.unlink(missing_ok=True)
            path.write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
        for names, cgroup in cgroups.items():
            cgroup.mkdir()
            sh('mkdir "$2"; mount --bind "$1" "$2"', cgroup, root / "sys/fs/cgroup" / names)
        for path in shared:
            sh('mkdir -p "$2$1"; mount --bind -o ro "$1" "$2$1"', path, root)
        boot = """cd "$1"; pivot_root . mnt; umount -l /mnt; hostname "$2"
            ip link set lo up; echo up; exec sleep infinity"""
        self.holder = subprocess.Popen(
            ["unshare", "--mount", "--net", "--uts", "sh", "-ec", boot, "sh", root, name],
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
        )
        # Until then, entering it would be entering the host's file system.
        if not self.holder.stdout or self.holder.stdout.readline() != b"up\n":
            raise RuntimeError(f"{name} did not come up")
        (home.parent / "machines" / name).write_text(str(self.holder.pid))

    def command(self, script: str) -> list[str]:
        enter = ["nsenter", "-t", str(self.holder.pid), "-m", "-n", "-u"]
        return [*enter, "bash", "-euo", "pipefail", "-c", f"cd\n{script}"]

    def attempt(self, script: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.command(script),
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def run(self, script: str) -> str:
        """Gives the output of a script that must succeed."""
        done = self.attempt(script)
        if done.returncode:
            raise AssertionError(f"on {self.name}:\n{script}\n{done.stdout}{done.stderr}")
        return done.stdout


def removed(cgroups: list[Path]) -> bool:
    """Ends the units and tasks in the machines' cgroups, and tries to remove those."""
    for top in cgroups:
        for directory, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                for pid in Path(directory, "cgroup.procs").read_text().split():
                    if int(pid) > 1:
                        os.kill(int(pid), signal.SIGKILL)
                os.rmdir(directory)
    return not any(top.exists() for top in cgroups)


@contextlib.contextmanager
def network(names: list[str], scratch: Path, shared: list[Path]) -> Iterator[dict[str, Machine]]:
    """Machines that know each other by these names, and can read the `shared` directories."""
    if os.getpid() != 1:
        sys.exit("error: run this through .ci/deployment, which makes its namespaces")
    sh('mount -t tmpfs tmpfs "$1"; mkdir "$1/machines"', scratch)
    sh("ip link add name switch type bridge; ip link set dev switch up")
    addresses = {name: f"10.0.0.{number}" for number, name in enumerate(names, 1)}
    hosts = "".join(f"{address} {name}\n" for name, address in addresses.items())
    (scratch / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
    machines: dict[str, Machine] = {}
    made: list[Path] = []
    try:
        for name, address in addresses.items():
            leaf = f"allot-{scratch.name}-{name}"
            cgroups = {names: own / leaf for names, own in own_cgroups().items()}
            made += cgroups.values()
            machine = machines[name] = Machine(name, scratch / name, cgroups, shared)
            cable = """ip link add name "to-$1" type veth peer name eth0 netns "$2"
                ip link set dev "to-$1" master switch up"""
            sh(cable, name, machine.holder.pid)
            machine.run(f"ip address add {address}/24 dev eth0; ip link set dev eth0 up")
        yield machines
    except Exception:
        for name, machine in machines.items():
            print(f"---- {name} ----\n{machine.attempt('tail -n 20 /run/units/*.log').stdout}")
        raise
    finally:
        wait_until("the cgroups are removed", lambda: removed(made))
