"""A Toil workflow that adds up squares, one job for each. With --fail, its first job fails."""

import os

from toil.common import Toil
from toil.job import Job, Promise

NEEDS = {"cores": 1, "memory": "100M", "disk": "10M"}


def square(number: int) -> int:
    assert "MESOS_EXECUTOR_ID" in os.environ, "this job is not in an executor"
    return number * number


def fan_out(job: Job, count: int) -> Promise:
    squares = [job.addChildFn(square, number, **NEEDS).rv() for number in range(1, count + 1)]
    return job.addFollowOnFn(add_up, squares, **NEEDS).rv()


def add_up(squares: list[int]) -> int:
    return sum(squares)


def fail() -> None:
    raise RuntimeError("this job fails on purpose")


if __name__ == "__main__":
    parser = Job.Runner.getDefaultArgumentParser()
    parser.add_argument("--fail", action="store_true")
    options = parser.parse_args()
    root = Job.wrapFn(fail, **NEEDS) if options.fail else Job.wrapJobFn(fan_out, 4, **NEEDS)
    with Toil(options) as toil:
        print(toil.start(root))
