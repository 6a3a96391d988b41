"""The schedulers that are compared, by their names on the command line."""

from .allot import Allot, AllotRun, AllotWithoutIsolation
from .base import Scheduler
from .hyperqueue import HyperQueue
from .nomad import Nomad
from .slurm import Slurm
from .xargs import Xargs

SCHEDULERS: dict[str, type[Scheduler]] = {
    "allot": Allot,
    "allot-none": AllotWithoutIsolation,
    "allot-run": AllotRun,
    "hyperqueue": HyperQueue,
    "slurm": Slurm,
    "nomad": Nomad,
    "xargs": Xargs,
}
