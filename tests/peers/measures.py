"""The measures. Each is the same code for every scheduler."""

import os
import random
import select
import statistics
import time
from collections.abc import Callable

from .records import Figures, TrialError
from .schedulers.base import Scheduler
from .usage import CpuMeter, processes
from .waiting import LIMIT_SECONDS, wait_for

SLOTS = 16
TRUE = ("/bin/true",)
SLEEP = ("/bin/sleep", "3600")


def throughput(scheduler: Scheduler, count: int) -> Figures:
    scheduler.start(SLOTS)
    scheduler.run(TRUE, SLOTS)
    scheduler.prepare(TRUE, count)
    meter = CpuMeter()
    scheduler.submit()
    scheduler.finish()
    spent = meter.read()
    return {"tasks/s": count / spent.wall, "CPU ms": 1000 * spent.own / count}


def latency(scheduler: Scheduler, count: int) -> Figures:
    """The task writes the time into a pipe, so no client polls while it starts."""
    pipe = scheduler.home / "started"
    os.mkfifo(pipe)
    pipe.chmod(0o666)
    started = os.open(pipe, os.O_RDWR)
    scheduler.start(SLOTS)
    scheduler.run(TRUE, 1)
    pauses = random.Random(0)
    delays = []
    for _ in range(count):
        scheduler.prepare(("/bin/sh", "-c", f"exec /bin/date +%s.%N >{pipe}"), 1)
        # Lets the cluster go idle, and stays out of step with its timers.
        time.sleep(pauses.uniform(0.05, 0.15))
        submitted = time.time()
        scheduler.submit()
        if not select.select([started], [], [], LIMIT_SECONDS)[0]:
            scheduler.finish()
            raise TrialError("the task did not note its start")
        delays.append(float(os.read(started, 64)) - submitted)
        scheduler.finish()
    return {"start ms": 1000 * statistics.median(delays)}


def memory(scheduler: Scheduler, count: int) -> Figures:
    """Idle first, then with a slot for each of `count` sleeping tasks."""

    def anonymous_kib() -> int:
        # File pages would mislead: the daemons' share of libc falls as tasks map it too.
        counted = (p for p in processes() if p.argv != SLEEP and not scheduler.is_client(p))
        return sum(process.kib("Pss_Anon") for process in counted)

    scheduler.start(count)
    time.sleep(3)
    figures = {}
    for role, members in (("server", scheduler.server()), ("worker", scheduler.worker())):
        figures[f"{role} RSS"] = sum(process.kib("Rss") for process in members) / 1024
        figures[f"{role} PSS"] = sum(process.kib("Pss") for process in members) / 1024
    scheduler.run(TRUE, 1)
    time.sleep(0.5)
    before = anonymous_kib()
    scheduler.prepare(SLEEP, count)
    scheduler.submit()
    wait_for(
        f"{count} running tasks",
        lambda: sum(process.argv == SLEEP for process in processes()) == count,
        every=0.1,
    )
    time.sleep(1)
    return figures | {"task KiB": (anonymous_kib() - before) / count}


MEASURES: dict[str, Callable[[Scheduler, int], Figures]] = {
    "throughput": throughput,
    "latency": latency,
    "memory": memory,
}
