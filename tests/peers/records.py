"""What passes, as JSON, between the command and a trial's own process."""

from dataclasses import dataclass, field

Figures = dict[str, float]


@dataclass(frozen=True)
class Trial:
    """One measure of one peer on a fresh cluster, with `count` tasks."""

    peer: str
    measure: str
    count: int


@dataclass
class Result:
    figures: Figures = field(default_factory=dict)
    version: str = ""
    # The cores that the rest of the machine kept busy meanwhile.
    other_cores: float = 0.0
    error: str = ""


class TrialError(Exception):
    """The peer did not do what the measure needs."""
