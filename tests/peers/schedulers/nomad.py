"""Nomad's server and client agents, with the raw_exec driver, through the HTTP API."""

import contextlib
import http.client
import json
import uuid
from typing import Any

from ..records import TrialError
from ..waiting import output_of
from .base import LOOPBACK, TASK_MIB, Scheduler, is_listening

SERVER_PORT, WORKER_PORT = 4646, 4656
TASK_MHZ = 100


def _api(path: str, body: object = None) -> Any:  # noqa: ANN401
    """The decoded answer. A read gives None while the server is not ready for it."""
    connection = http.client.HTTPConnection(LOOPBACK, SERVER_PORT, timeout=30)
    with contextlib.closing(connection):
        if body is None:
            connection.request("GET", f"/v1/{path}")
        else:
            connection.request("PUT", f"/v1/{path}", json.dumps(body))
        response = connection.getresponse()
        if response.status == 200:
            return json.load(response)
        if body is not None:
            raise TrialError(f"Nomad refused {path}: {response.read().decode()}")
    return None


class Nomad(Scheduler):
    title = "Nomad {version}, `raw_exec`"
    throughput_tasks = 64

    def version(self) -> str:
        return output_of("nomad", "version").split()[1].removeprefix("v")

    def _agent(self, role: str, port: int, settings: dict[str, object]) -> None:
        shared = {
            "name": role,
            "data_dir": f"{self.home}/{role}",
            "log_level": "WARN",
            "bind_addr": LOOPBACK,
            "ports": {"http": port, "rpc": port + 1, "serf": port + 2},
            "advertise": {"http": LOOPBACK, "rpc": LOOPBACK, "serf": LOOPBACK},
            "disable_update_check": True,
            "disable_anonymous_signature": True,
            "consul": {
                # The agent dials this even with the rest off.
                "address": f"unix://{self.home}/no-consul",
                "auto_advertise": False,
                "server_auto_join": False,
                "client_auto_join": False,
            },
        }
        config = self.home / f"{role}.json"
        config.write_text(json.dumps(shared | settings))
        self.spawn(role, "nomad", "agent", "-config", config)
        self.await_ready(role, lambda: is_listening(port))

    def start(self, slots: int) -> None:
        self._agent("server", SERVER_PORT, {"server": {"enabled": True, "bootstrap_expect": 1}})
        self.await_ready("server", lambda: _api("status/leader?stale"))
        # A client whose first registration fails backs off for many seconds, so this also waits
        # for the new leader's signing keys.
        self.await_ready("server", lambda: _api("operator/keyring/keys"))
        client = {
            "enabled": True,
            "servers": [f"{LOOPBACK}:{SERVER_PORT + 1}"],
            "network_interface": "lo",
            "cpu_disable_dmidecode": True,
            "cpu_total_compute": slots * TASK_MHZ,
            "memory_total_mb": slots * TASK_MIB,
            "gc_max_allocs": 100_000,
            "gc_disk_usage_threshold": 99,
            "gc_inode_usage_threshold": 99,
            "options": {
                "driver.allowlist": "raw_exec",
                "fingerprint.allowlist": "arch,cgroup,cpu,host,memory,network,nomad,signal,storage",
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
            },
        }
        plugin = [{"raw_exec": [{"config": [{"enabled": True}]}]}]
        self._agent("worker", WORKER_PORT, {"client": client, "plugin": plugin})
        self.await_ready("worker", lambda: any(n["Status"] == "ready" for n in _api("nodes") or []))

    def submit(self) -> None:
        self._job = uuid.uuid4().hex
        task = {
            "Name": "task",
            "Driver": "raw_exec",
            "Config": {"command": self.argv[0], "args": self.argv[1:]},
            "Resources": {"CPU": TASK_MHZ, "MemoryMB": TASK_MIB},
            "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
        }
        group = {
            "Name": "group",
            "Count": self.count,
            "Tasks": [task],
            "EphemeralDisk": {"SizeMB": 10},
            # A failure must show, and not hide in the time.
            "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
            "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        }
        _api("jobs", {"Job": {"ID": self._job, "Type": "batch", "TaskGroups": [group]}})

    def succeeded(self) -> bool:
        answer = _api(f"job/{self._job}/summary")
        if answer is None:
            return False
        counts: dict[str, int] = answer["Summary"]["group"]
        if counts["Failed"] or counts["Lost"]:
            raise TrialError(f"tasks failed: {counts}")
        return counts["Complete"] == self.count
