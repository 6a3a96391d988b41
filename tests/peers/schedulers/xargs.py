"""No scheduler at all: the floor of what it costs to start a process."""

from ..waiting import output_of
from .base import Scheduler


class Xargs(Scheduler):
    title = "`xargs -P2`"
    measures = ("throughput",)

    def version(self) -> str:
        return output_of("xargs", "--version").splitlines()[0].split()[-1]

    def start(self, slots: int) -> None:
        pass

    def submit(self) -> None:
        lines = self.home / "lines"
        lines.write_text("x\n" * self.count)
        self.spawn("client", "xargs", f"--arg-file={lines}", "-P2", "-I{}", *self.argv)

    def succeeded(self) -> bool:
        return self.client_succeeded()
