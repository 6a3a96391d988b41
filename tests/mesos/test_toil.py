"""Toil, through its own executor."""

import subprocess
import sys

from cluster import DEADLINE, HERE, Cluster


def run_workflow(cluster: Cluster, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, HERE / "workflow.py", cluster.root / "jobs", *flags]
    command += ["--batchSystem=mesos", f"--mesosEndpoint={cluster.address}", "--retryCount=0"]
    command += [f"--workDir={cluster.root}", f"--coordinationDir={cluster.root}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    print(done.stderr)
    return done


def states(cluster: Cluster) -> list[str]:
    return [task["state"] for task in cluster.listing("tasks")]


def test_a_workflow_fans_out_and_in(cluster: Cluster) -> None:
    done = run_workflow(cluster)
    assert (done.returncode, done.stdout) == (0, "30\n")
    assert states(cluster).count("finished") >= 6


def test_a_job_that_fails_is_reported(cluster: Cluster) -> None:
    done = run_workflow(cluster, "--fail")
    assert done.returncode != 0
    assert "RuntimeError: this job fails on purpose" in done.stderr
    assert "FailedJobsException" in done.stderr
    assert "failed" in states(cluster)
