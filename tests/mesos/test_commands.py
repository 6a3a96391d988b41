"""The clients that run plain commands, and the one that lists them."""

import getpass
import os
import subprocess
from queue import Queue
from threading import Thread

from mesoshttp.client import MesosClient
from mesoshttp.offers import Offer
from task_processing.plugins.mesos.mesos_task_executor import MesosTaskExecutor
from task_processing.plugins.mesos.task_config import MesosTaskConfig

from cluster import DEADLINE, Cluster, scalar


def test_task_processing_runs_a_task(cluster: Cluster) -> None:
    out = cluster.root / "out"
    executor = MesosTaskExecutor("*", mesos_address=cluster.address, initial_decline_delay=0)
    try:
        command, environment = f"echo $WORD >'{out}'", {"WORD": "done"}
        executor.run(MesosTaskConfig(cmd=command, containerizer="MESOS", environment=environment))
        while not (event := executor.get_event_queue().get(timeout=DEADLINE)).terminal:
            pass
    finally:
        executor.stop()
    assert (event.platform_type, event.success) == ("finished", True), event
    assert out.read_text() == "done\n"


def run_with_mesoshttp(cluster: Cluster, command: str, until: str) -> MesosClient:
    """Returns when the task has that state."""
    client = MesosClient(
        [f"http://{cluster.address}"], frameworkName="brittle", frameworkUser=getpass.getuser()
    )
    waiting, states = ["greeting"], Queue[str]()

    def on_offers(offers: list[Offer]) -> None:
        for offer in offers:
            if not waiting:
                offer.decline()
                continue
            task = {
                "name": "gr\u00fc\u00dfe",
                "task_id": {"value": waiting.pop()},
                "agent_id": offer.get_offer()["agent_id"],
                "resources": [scalar("cpus", 1), scalar("mem", 64)],
                "command": {"value": command},
            }
            offer.accept([task])

    client.on(MesosClient.OFFERS, on_offers)
    client.on(MesosClient.UPDATE, lambda update: states.put(update["status"]["state"]))
    Thread(target=client.register, daemon=True).start()
    while (state := states.get(timeout=DEADLINE)) != until:
        assert state in ("TASK_STARTING", "TASK_RUNNING")
    return client


def test_mesoshttp_runs_a_task(cluster: Cluster) -> None:
    out = cluster.root / "out"
    run_with_mesoshttp(cluster, f"echo done >'{out}'", until="TASK_FINISHED").tearDown()
    assert out.read_text() == "done\n"


def test_avmesos_cli_lists_agents_frameworks_and_tasks(cluster: Cluster) -> None:
    client = run_with_mesoshttp(cluster, "sleep 600", until="TASK_RUNNING")
    config = cluster.root / "cli.toml"
    config.write_text(f'[master]\naddress = "http://{cluster.address}"\n')

    def rows(noun: str) -> list[list[str]]:
        environment = {**os.environ, "MESOS_CLI_CONFIG": str(config)}
        command = ["mesos-cli", noun, "list"]
        table = subprocess.check_output(command, env=environment, text=True, timeout=DEADLINE)
        return [line.split() for line in table.splitlines()[1:] if line.strip()]

    try:
        assert rows("agent") == [[cluster.listing("agents")[0]["id"], "localhost", "True"]]
        assert rows("framework") == [[client.frameworkId, "True", "brittle"]]
        assert rows("task") == [["greeting", "TASK_RUNNING", client.frameworkId]]
    finally:
        client.tearDown()
