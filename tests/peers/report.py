"""Turns results into Markdown: the medians, and Allot against its targets."""

import operator
import statistics
from collections import defaultdict
from collections.abc import Sequence

from .records import Figures, Result, Trial
from .schedulers import SCHEDULERS

COLUMNS = {
    "Tasks/s": ("tasks/s",),
    "CPU per task, ms": ("CPU ms",),
    "Submit to start, ms": ("start ms",),
    "Memory per task, KiB": ("task KiB",),
    "Idle server / worker, RSS in MiB": ("server RSS", "worker RSS"),
    "The same, PSS": ("server PSS", "worker PSS"),
}
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# What, whose figure, the bound, and whether that is a multiple of HyperQueue's figure or MiB.
TARGETS = (
    ("Tasks/s with cgroups", "allot", "tasks/s", "at least", 1.0, True),
    ("Tasks/s with `--isolation none`", "allot-none", "tasks/s", "at least", 1.5, True),
    ("Submit to start with cgroups", "allot", "start ms", "at most", 1.0, True),
    ("Idle master, RSS", "allot", "server RSS", "under", 25, False),
    ("Idle agent and supervisor, RSS", "allot", "worker RSS", "under", 15, False),
)


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join((first, "|---" * len(head) + "|", *rest))


def _medians(results: Sequence[Result]) -> Figures:
    samples = defaultdict(list)
    for result in results:
        for name, value in result.figures.items():
            samples[name].append(value)
    return {name: statistics.median(values) for name, values in samples.items()}


def _row(peer: str, results: Sequence[Result]) -> list[str]:
    figures = _medians(results)
    cells = (
        " / ".join(_number(figures[name]) for name in names if name in figures)
        for names in COLUMNS.values()
    )
    version = max(result.version for result in results)
    load = max(result.other_cores for result in results)
    return [SCHEDULERS[peer].title.format(version=version), *cells, f"{load:.2f}"]


def _verdicts(medians: dict[str, Figures]) -> list[list[str]]:
    rows = []
    for what, peer, name, bound, limit, relative in TARGETS:
        value = medians.get(peer, {}).get(name)
        base = medians.get("hyperqueue", {}).get(name) if relative else 1
        if value is not None and base is not None:
            unit = "x HyperQueue's" if relative else "MiB"
            met = "yes" if BOUNDS[bound](value / base, limit) else "no"
            rows.append([what, f"{bound} {limit} {unit}", f"{value / base:.2f}", met])
    return rows


def progress(trial: Trial, result: Result) -> str:
    figures = ", ".join(f"{name} {_number(value)}" for name, value in result.figures.items())
    outcome = f"failed: {result.error}" if result.error else figures
    return f"{trial.peer}, {trial.measure}: {outcome}; other work {result.other_cores:.2f} cores"


def markdown(results: Sequence[tuple[Trial, Result]]) -> str:
    by_peer = defaultdict(list)
    for trial, result in results:
        by_peer[trial.peer].append(result)
    rows = [_row(peer, own) for peer, own in by_peer.items()]
    parts = [_table(("", *COLUMNS, "Most other work, cores"), rows)]
    if verdicts := _verdicts({peer: _medians(own) for peer, own in by_peer.items()}):
        parts.append(_table(("Allot", "Target", "Measured", "Met"), verdicts))
    parts += (progress(trial, result) for trial, result in results if result.error)
    return "\n\n".join(parts)
