"""A trial's cgroups: one beneath the caller's in each hierarchy."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .waiting import wait_for


def _own() -> dict[str, str]:
    """This process's path in each hierarchy, by its list of controllers ("" for v2)."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path for _, controllers, path in rows}


def _mounts() -> dict[str, Path]:
    """Each hierarchy's mount point, by its list of controllers."""
    hierarchies = _own()
    mounts = {}
    for line in Path("/proc/mounts").read_text().splitlines():
        _, point, kind, options = line.split()[:4]
        for key in hierarchies:
            is_v1 = kind == "cgroup" and set(key.split(",")) <= set(options.split(","))
            if is_v1 or (kind == "cgroup2" and not key):
                mounts[key] = Path(point)
    return mounts


def mount_of(controller: str) -> Path | None:
    return next((at for key, at in _mounts().items() if controller in key.split(",")), None)


def _remove_tree(top: Path) -> None:
    def removed() -> bool:
        with contextlib.suppress(OSError):
            # A frozen process cannot die.
            for state in top.rglob("freezer.state"):
                state.write_text("THAWED")
            for directory, _, _ in os.walk(top, topdown=False):
                os.rmdir(directory)
        return not top.exists()

    wait_for(f"removal of {top}", removed)


@contextlib.contextmanager
def children(name: str) -> Iterator[dict[Path, Path]]:
    """Yields the new cgroups by mount point. Removes them, and all that a peer made beneath."""
    own = _own()
    made = {}
    with contextlib.ExitStack() as cleanup:
        for key, point in _mounts().items():
            child = point / own[key].lstrip("/") / name
            child.mkdir()
            cleanup.callback(_remove_tree, child)
            # A new v1 cpuset is empty, and admits nobody.
            if "cpuset" in key.split(","):
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (child / setting).write_text((child.parent / setting).read_text())
            made[point] = child
        yield made
