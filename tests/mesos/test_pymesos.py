"""pymesos: a scheduler with a custom executor, and the operator's client."""

import getpass
import sys
import time
from queue import Queue

from addict import Dict
from pymesos import (
    MesosOperatorMasterDriver,
    MesosSchedulerDriver,
    OperatorMaster,
    Scheduler,
    decode_data,
    encode_data,
)

from cluster import DEADLINE, HERE, Cluster, scalar, wait_for

EXECUTOR = {
    "executor_id": {"value": "shouter"},
    "command": {
        "value": f"'{sys.executable}' '{HERE / 'executor.py'}'",
        "environment": {"variables": [{"name": "KEY", "value": "hunter2"}]},
    },
    "resources": [scalar("cpus", 0.1), scalar("mem", 128)],
}


class Recorder(Scheduler):
    """Launches two tasks in one executor, and queues all that it is told."""

    def __init__(self) -> None:
        self.agent: Dict | None = None
        self.subscriptions: Queue[str] = Queue()
        self.statuses: Queue[Dict] = Queue()
        self.messages: Queue[bytes] = Queue()

    def registered(self, driver: MesosSchedulerDriver, framework_id: Dict, _: Dict) -> None:
        self.subscriptions.put(framework_id.value)

    def reregistered(self, driver: MesosSchedulerDriver, _: Dict) -> None:
        self.subscriptions.put(driver.framework_id)

    def resourceOffers(self, driver: MesosSchedulerDriver, offers: list[Dict]) -> None:
        for offer in offers:
            if self.agent:
                driver.declineOffer(offer.id)
                continue
            self.agent = offer.agent_id
            driver.launchTasks(offer.id, [self.task(name) for name in ("one", "two")])

    def task(self, name: str) -> Dict:
        return Dict(
            name=name,
            task_id={"value": name},
            agent_id=self.agent,
            executor=EXECUTOR,
            data=encode_data(name.encode()),
            resources=[scalar("cpus", 1), scalar("mem", 32)],
        )

    def statusUpdate(self, driver: MesosSchedulerDriver, status: Dict) -> None:
        self.statuses.put(status)

    def frameworkMessage(self, driver: MesosSchedulerDriver, _: Dict, __: Dict, data: str) -> None:
        self.messages.put(decode_data(data))

    def status(self, task: str, state: str, reason: str | None = None) -> Dict:
        """Passes over other tasks' updates, and those that are sent again after a restart."""
        while True:
            status = self.statuses.get(timeout=DEADLINE)
            if (status.task_id.value, status.state, status.get("reason")) == (task, state, reason):
                return status
            assert status.state in ("TASK_RUNNING", "TASK_KILLED"), status


def test_a_scheduler_and_its_executor_outlast_the_master(cluster: Cluster) -> None:
    scheduler = Recorder()
    framework = Dict(user=getpass.getuser(), name="recorder", hostname="localhost", checkpoint=True)
    framework.failover_timeout = 600
    driver = MesosSchedulerDriver(scheduler, framework, cluster.address, use_addict=True)

    def shout(text: bytes) -> bytes:
        driver.sendFrameworkMessage(EXECUTOR["executor_id"], scheduler.agent, encode_data(text))
        return scheduler.messages.get(timeout=DEADLINE)

    driver.start()
    try:
        framework_id = scheduler.subscriptions.get(timeout=DEADLINE)
        started = [scheduler.statuses.get(timeout=DEADLINE) for _ in range(2)]
        assert [status.state for status in started] == ["TASK_RUNNING"] * 2
        assert sorted(decode_data(status.data) for status in started) == [b"one", b"two"]
        assert shout(b"hello \xff") == b"HELLO \xff"

        state = MesosOperatorMasterDriver(cluster.address).getState()["get_state"]
        [executor] = state["get_executors"]["executors"]
        assert executor["executor_info"]["executor_id"] == EXECUTOR["executor_id"]
        tasks = state["get_tasks"]["tasks"]
        assert [task["executor_id"] for task in tasks] == [EXECUTOR["executor_id"]] * 2
        assert "hunter2" not in str(state) and encode_data(b"one") not in str(state)

        driver.killTask({"value": "one"})
        assert scheduler.status("one", "TASK_KILLED").message == "as asked"

        cluster.restart_master()
        assert scheduler.subscriptions.get(timeout=DEADLINE) == framework_id
        wait_for("the agent", lambda: cluster.listing("agents")[0]["state"] == "connected")
        driver.reconcileTasks([])
        scheduler.status("two", "TASK_RUNNING", "REASON_RECONCILIATION")
        driver.reconcileTasks([{"task_id": {"value": "never"}}])
        scheduler.status("never", "TASK_LOST", "REASON_RECONCILIATION")
        assert shout(b"again") == b"AGAIN"
        driver.killTask({"value": "two"})
        scheduler.status("two", "TASK_KILLED")
    finally:
        driver.stop()
        driver.join()


class Watcher(OperatorMaster):
    def __init__(self) -> None:
        self.states: list[str] = []

    def taskUpdated(self, event: Dict) -> None:
        self.states.append(event.state)


def test_the_operator_reads_state_sets_weights_and_follows_tasks(cluster: Cluster) -> None:
    watcher = Watcher()
    operator = MesosOperatorMasterDriver(cluster.address, watcher, use_addict=True)
    assert operator.getHealth()["get_health"]["healthy"]
    [agent] = operator.getState()["get_state"]["get_agents"]["agents"]
    assert agent["agent_info"]["hostname"] == "localhost"

    weights = [{"role": "eng", "weight": 2.5}]
    operator.updateWeights(weights)
    assert operator.getWeights()["get_weights"]["weight_infos"] == weights
    assert [(role["name"], role["weight"]) for role in cluster.listing("roles")] == [("eng", 2.5)]

    def has_seen_a_task_finish() -> bool:
        # The client does not say when it has subscribed.
        cluster.allot("run", "--", "true")
        return "TASK_FINISHED" in watcher.states

    operator.start()
    try:
        wait_for("an event", has_seen_a_task_finish)
    finally:
        operator.stop()
        operator.join()


def test_an_idle_connection_stays_open(cluster: Cluster) -> None:
    """pymesos makes all its calls over one, and repeats none. HTTP libraries close it at 30 s."""
    operator = MesosOperatorMasterDriver(cluster.address)
    health = operator.getHealth()
    time.sleep(32)
    assert operator.getHealth() == health
