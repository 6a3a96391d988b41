"""An Allot scheduler that runs one command as a task, over TLS. README.md says how to start it."""

import os
import queue
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import grpc

from allot.v1 import resources_pb2, scheduler_pb2_grpc, task_pb2
from allot.v1 import scheduler_pb2 as api

SHAPE = resources_pb2.Resources(cpu_millis=100, mem_bytes=32 << 20)
DEMAND = api.SchedulerCall(declare=api.Demand(key="main", shape=SHAPE, count=1))


def run(
    stub: scheduler_pb2_grpc.SchedulerStub, token: str, task: task_pb2.TaskSpec
) -> task_pb2.TaskStatus:
    """Declares demand, accepts an offer, and returns the task's final update."""
    calls: queue.SimpleQueue[api.SchedulerCall | None] = queue.SimpleQueue()
    # A client that breaks off leaves nothing behind for longer than this.
    info = api.FrameworkInfo(name=task.id, failover_timeout_millis=10_000)
    calls.put(api.SchedulerCall(subscribe=api.Subscribe(info=info, instance_id=uuid.uuid4().hex)))
    events: Iterator[api.SchedulerEvent] = stub.Session(
        iter(calls.get, None), metadata=[("authorization", f"Bearer {token}")]
    )
    last = task_pb2.TaskStatus()
    try:
        for event in events:
            match event.WhichOneof("event"):
                case "subscribed":
                    calls.put(DEMAND)
                case "demand_refused":
                    sys.exit(f"error: {event.demand_refused.message}")
                case "offer":
                    launch = api.Launch(task=task, demand_key="main")
                    accept = api.Accept(offer_id=event.offer.id, launches=[launch])
                    calls.put(api.SchedulerCall(accept=accept))
                case "launched":
                    # A dropped launch leaves the demand standing, so another offer follows.
                    for result in event.launched.results:
                        if result.verdict == api.LaunchResult.VERDICT_INVALID:
                            sys.exit(f"error: {result.message}")
                case "update":
                    last = event.update
                    seen = api.Acknowledge(task_id=last.task_id, sequence=last.sequence)
                    calls.put(api.SchedulerCall(acknowledge=seen))
                    if last.state >= task_pb2.TASK_STATE_FINISHED:
                        calls.put(api.SchedulerCall(teardown=api.Teardown()))
    finally:
        calls.put(None)
    return last


def main() -> None:
    try:
        master, token, ca = (os.environ[f"ALLOT_{name}"] for name in ("MASTER", "TOKEN", "CA_FILE"))
    except KeyError as missing:
        sys.exit(f"error: set {missing}")
    trust = grpc.ssl_channel_credentials(Path(ca).read_bytes())
    command = task_pb2.Command(argv=sys.argv[1:] or ["echo", "hello"])
    task = task_pb2.TaskSpec(id=f"python-{uuid.uuid4().hex[:12]}", resources=SHAPE, command=command)
    for _ in range(20):
        with grpc.secure_channel(master, trust) as channel:
            try:
                end = run(scheduler_pb2_grpc.SchedulerStub(channel), token.strip(), task)
            except grpc.RpcError as error:
                # A follower has done nothing, and names the leader if it knows one.
                pairs = cast(Iterable[tuple[str, str]], error.trailing_metadata() or ())
                leader = dict(pairs).get("allot-leader")
                if leader is None:
                    sys.exit(f"error: {error.details()}")
                master = leader or master
                time.sleep(0.25)
                continue
        print(task.id, task_pb2.TaskState.Name(end.state))
        sys.exit(end.state != task_pb2.TASK_STATE_FINISHED)
    sys.exit("error: the masters have no leader")


if __name__ == "__main__":
    main()
