"""The process that takes one measure, inside the confinement."""

import dataclasses
import json
import sys
from pathlib import Path

from . import confinement
from .measures import MEASURES
from .records import Result, Trial, TrialError
from .schedulers import SCHEDULERS
from .usage import CpuMeter


def take(trial: Trial, home: Path) -> Result:
    result = Result()
    scheduler = SCHEDULERS[trial.peer](home)
    meter = CpuMeter()
    try:
        result.figures = MEASURES[trial.measure](scheduler, trial.count)
        result.version = scheduler.version()
    except (TrialError, OSError) as error:
        result.error = str(error)
        for log in sorted(home.glob("*.log")):
            tail = log.read_text(errors="replace").splitlines()[-10:]
            print(f"--- {log.name}", *tail, sep="\n", file=sys.stderr)
    spent = meter.read()
    result.other_cores = spent.others / spent.wall
    return result


def main() -> None:
    trial, binds = map(json.loads, sys.argv[1:])
    confinement.enter(binds)
    result = take(Trial(**trial), Path.cwd())
    Path(confinement.RESULT_FILE).write_text(json.dumps(dataclasses.asdict(result)))


if __name__ == "__main__":
    main()
