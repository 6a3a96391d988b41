"""Gives each trial a directory, cgroups and namespaces of its own.

Its network has only loopback, even for a peer that listens on every address. When it ends, the
kernel ends its processes and no others. What a peer takes for the root cgroups are new children of
the caller's.
"""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from . import cgroups
from .records import Result, Trial
from .waiting import output_of

TRIAL_LIMIT_SECONDS = 400
RESULT_FILE = "result.json"
NAMESPACES = ("--net", "--uts", "--ipc", "--cgroup", "--mount", "--pid", "--mount-proc")
# Nothing else is passed on, so that no ALLOT_MASTER or NOMAD_ADDR points a peer elsewhere.
VARIABLES = ("PATH", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "SLURM_UNPACKED")


def run(trial: Trial) -> Result:
    """Runs `peers.trial` confined, and leaves nothing behind."""
    with (
        tempfile.TemporaryDirectory(prefix="peers-") as home,
        cgroups.children(Path(home).name) as children,
    ):
        # Allot's tasks run as `nobody`, and munged wants its socket open to all.
        os.chmod(home, 0o755)

        def join_cgroups() -> None:
            for child in children.values():
                (child / "cgroup.procs").write_text("0")

        binds = {str(point): str(child) for point, child in children.items()}
        arguments = map(json.dumps, (dataclasses.asdict(trial), binds))
        unshare = subprocess.Popen(
            ["unshare", *NAMESPACES, "--fork", "--kill-child"]
            + [sys.executable, "-m", "peers.trial", *arguments],
            cwd=home,
            env={name: os.environ[name] for name in VARIABLES} | {"HOME": home, "TMPDIR": home},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=join_cgroups,
        )
        try:
            if status := unshare.wait(TRIAL_LIMIT_SECONDS):
                return Result(error=f"the trial exited with {status}")
            return Result(**json.loads(Path(home, RESULT_FILE).read_text()))
        except subprocess.TimeoutExpired:
            return Result(error=f"the trial took over {TRIAL_LIMIT_SECONDS} s")
        finally:
            unshare.kill()
            unshare.wait()


def enter(binds: dict[str, str]) -> None:
    """Finishes the set-up from within. Returns in a child, while process 1 reaps orphans."""
    if os.getpid() != 1:
        sys.exit("a trial runs only in namespaces of its own: use tests/peers/run")
    for point, child in binds.items():
        output_of("mount", "--no-mtab", "--bind", child, point)
    socket.sethostname("localhost")
    output_of("ip", "link", "set", "lo", "up")
    # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as IPv4.
    output_of("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    if measurer := os.fork():
        while True:
            pid, status = os.wait()
            if pid == measurer:
                os._exit(1 if status else 0)
