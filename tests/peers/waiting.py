"""Waits that end."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from .records import TrialError

LIMIT_SECONDS = 120


def wait_for(what: str, done: Callable[[], object], every: float = 0.01) -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not done():
        if time.monotonic() > deadline:
            raise TrialError(f"no {what} within {LIMIT_SECONDS} s")
        time.sleep(every)


def output_of(*argv: str | Path) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, timeout=LIMIT_SECONDS, check=False)
    if done.returncode != 0:
        raise TrialError(f"{argv[0]} exited with {done.returncode}: {done.stderr.strip()}")
    return done.stdout.strip()
