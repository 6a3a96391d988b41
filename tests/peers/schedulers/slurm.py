"""Slurm with cgroups. Tasks are steps in one standing allocation.

That skips the batch scheduler, and is Slurm's quickest way to start a process. Each step needs a
live srun, and those that have not started wait in xargs.
"""

import os

from ..waiting import output_of
from .base import LOOPBACK, TASK_MIB, Scheduler, is_listening

SERVER_PORT, WORKER_PORT = 6817, 6818


class Slurm(Scheduler):
    title = "Slurm {version}, steps with cgroups"
    throughput_tasks = 250

    def version(self) -> str:
        return output_of("slurmd", "-V").split()[1]

    def _lay_over_usr(self) -> None:
        """Slurm's paths are compiled in, so this trial sees the unpacked packages as installed."""
        links = self.home / "links"
        (links / "sbin").mkdir(parents=True)
        for program in ("slurmctld", "slurmd", "slurmstepd"):
            (links / "sbin" / program).symlink_to(f"{program}-wlm")
        layers = f"lowerdir={links}:{os.environ['SLURM_UNPACKED']}/usr:/usr"
        output_of("mount", "--no-mtab", "-t", "overlay", "-o", layers, "overlay", "/usr")

    def _configure(self, slots: int) -> None:
        settings = f"""
            ClusterName=peers
            SlurmctldHost=localhost({LOOPBACK})
            SlurmctldPort={SERVER_PORT}
            SlurmdPort={WORKER_PORT}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            SlurmUser=root
            AuthInfo=socket={self.home}/munge.socket
            StateSaveLocation={self.home}/server
            SlurmdSpoolDir={self.home}/worker
            SlurmctldPidFile={self.home}/server.pid
            SlurmdPidFile={self.home}/worker.pid
            SlurmctldLogFile={self.home}/slurmctld.log
            SlurmdLogFile={self.home}/slurmd.log
            SlurmctldDebug=error
            SlurmdDebug=error
            MailProg=/bin/true
            MpiDefault=none
            AccountingStorageType=accounting_storage/none
            JobAcctGatherType=jobacct_gather/none
            SchedulerType=sched/builtin
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU_Memory
            DefMemPerCPU={TASK_MIB}
            ProctrackType=proctrack/cgroup
            TaskPlugin=task/cgroup
            SlurmdParameters=config_overrides
            NodeName=localhost NodeAddr={LOOPBACK} CPUs={slots} RealMemory={slots * TASK_MIB}
            PartitionName=all Nodes=localhost Default=YES
        """
        config = self.home / "slurm.conf"
        config.write_text("".join(f"{line.strip()}\n" for line in settings.splitlines()))
        os.environ["SLURM_CONF"] = str(config)
        (self.home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\n")
        (self.home / "server").mkdir()
        (self.home / "worker").mkdir()

    def _start_munge(self) -> None:
        output_of("mungekey", "--create", f"--keyfile={self.home}/munge.key")
        socket = self.home / "munge.socket"
        files = (f"--{kind}-file={self.home}/munge.{kind}" for kind in ("key", "pid", "seed"))
        options = ("--foreground", "--num-threads=10", f"--origin={LOOPBACK}", f"--socket={socket}")
        self.spawn("munged", "munged", *options, *files)
        self.await_ready("munged", socket.exists)

    def start(self, slots: int) -> None:
        self._slots = slots
        self._lay_over_usr()
        self._configure(slots)
        self._start_munge()
        self.spawn("server", "slurmctld", "-D")
        self.await_ready("server", lambda: is_listening(SERVER_PORT))
        self.spawn("worker", "slurmd", "-D")
        self.await_ready("worker", lambda: is_listening(WORKER_PORT))
        self.await_ready("worker", lambda: output_of("sinfo", "-ho%t") == "idle")
        # The cluster's first job, so its id is 1.
        output_of("salloc", "--no-shell", f"--ntasks={slots}")

    def submit(self) -> None:
        command = ["srun", "--jobid=1", "--ntasks=1", "--exact", "--overlap", *self.argv]
        if self.count > 1:
            lines = self.home / "lines"
            lines.write_text("x\n" * self.count)
            command = ["xargs", f"--arg-file={lines}", f"-P{self._slots}", "-I{}", *command]
        self.spawn("client", *command)

    def succeeded(self) -> bool:
        return self.client_succeeded()
