"""The command line: chooses the trials, runs them in turn, and prints the report."""

import argparse
import os
import signal
import sys

from . import cgroups, confinement, report
from .measures import MEASURES
from .records import Result, Trial
from .schedulers import SCHEDULERS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/peers/run",
        description="Measures Allot beside other schedulers, and prints Markdown tables.",
    )
    for flag, names in (("--peers", list(SCHEDULERS)), ("--measures", list(MEASURES))):
        text = f"any of {', '.join(names)} (default: all)"
        parser.add_argument(
            flag, nargs="+", choices=names, default=names, metavar="NAME", help=text
        )
    for flag, default, text in (
        ("--repeats", 3, "trials of each timing; memory has one (default: 3)"),
        ("--tasks", None, "tasks in a throughput trial (default: a few seconds' worth)"),
        ("--samples", 15, "tasks in a latency trial (default: 15)"),
        ("--sleepers", 100, "running tasks in a memory trial (default: 100)"),
    ):
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=text)
    return parser.parse_args()


def plan(options: argparse.Namespace) -> list[Trial]:
    """Every peer takes its turn before any repeats, so that the machine's drift hits all alike."""
    counts = {"throughput": options.tasks, "latency": options.samples, "memory": options.sleepers}
    return [
        Trial(peer, measure, counts[measure] or scheduler.throughput_tasks)
        for measure in MEASURES
        if measure in options.measures
        for _ in range(1 if measure == "memory" else options.repeats)
        for peer, scheduler in SCHEDULERS.items()
        if peer in options.peers and measure in scheduler.measures
    ]


def main() -> int:
    trials = plan(parse_options())
    if not trials:
        sys.exit("none of these measures applies to these peers")
    if os.geteuid() != 0 or cgroups.mount_of("cpuacct") is None:
        sys.exit("this needs root and cgroup v1, pure or hybrid")
    # Unwinding is what removes a trial's processes, cgroups and files.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    results: list[tuple[Trial, Result]] = []
    for place, trial in enumerate(trials, 1):
        result = confinement.run(trial)
        print(f"[{place}/{len(trials)}] {report.progress(trial, result)}", file=sys.stderr)
        results.append((trial, result))
    print(report.markdown(results))
    return 1 if any(result.error for _, result in results) else 0


sys.exit(main())
