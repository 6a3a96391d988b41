"""Follows docs/operators/how-to/deploy.md on empty machines, and checks the result.

Usage: guide.py SCRATCH PACKAGE NEWER_PACKAGE GENERATED_PYTHON
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from machines import ENVIRONMENT, PATIENCE, Machine, network, wait_until

CHECKOUT = Path(__file__).resolve().parents[2]
MASTERS, AGENTS = ["m1", "m2", "m3"], ["a1", "a2"]
UNITS = ["allot-master", "allot-agent", "allot-tasks"]


def commands(heading: str) -> str:
    """The shell blocks under one heading of the guide."""
    page = (CHECKOUT / "docs/operators/how-to/deploy.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"^```sh\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)
    assert blocks, f"no commands under {heading}"
    return "".join(blocks)


def follow(desk: Machine, heading: str) -> str:
    print(f"-- {heading}", flush=True)
    return desk.run(commands("Before you start") + commands(heading))


def active_units(machine: Machine) -> list[str]:
    return [unit for unit in UNITS if not machine.attempt(f"systemctl is-active {unit}").returncode]


def check_installation(machine: Machine) -> None:
    assert active_units(machine) == []
    assert machine.run("find /etc/systemd -name 'allot*'") == ""
    conffiles = machine.run("dpkg-query -W -f '${Conffiles}' allot").split()[::2]
    expected = ["allot/agent.toml", "allot/master.toml", "needrestart/conf.d/allot.conf"]
    assert conffiles == [f"/etc/{name}" for name in expected], conffiles
    assert machine.run("dpkg --verify allot") == ""
    machine.run("cd /usr/share; ls man/man1/allot-run.1.gz man/man8/allot-{master,agent}.8.gz")
    machine.run("cd /usr/share; ls bash-completion/completions/allot{,-master,-agent} allot/*.yml")
    # It only warns of a key that it does not know.
    units = " ".join(f"/usr/lib/systemd/system/{unit}.service" for unit in UNITS)
    complaints = machine.run(f"systemd-analyze verify --man=no {units} 2>&1")
    assert "allot" not in complaints, complaints


def check_secrets(machines: dict[str, Machine]) -> None:
    as_nobody = "setpriv --reuid nobody --regid nogroup --clear-groups"
    for name, path in [
        ("m1", "/etc/allot/credentials"),
        ("m1", "/var/lib/allot-master"),
        ("a1", "/etc/allot/agent.token"),
    ]:
        machines[name].run(f"test -e {path}; {as_nobody} test ! -r {path}")


def remove_join_token(machines: dict[str, Machine]) -> None:
    """The upgrade then restarts the agents with only their own credentials."""
    desk = machines["desk"]
    joined = json.loads(desk.run("allot token list --agents --json"))
    assert [it["hostname"] for it in joined] == AGENTS, joined
    desk.run("allot token revoke $(cut -d. -f2 agent.token)")
    machines["a2"].run("rm /etc/allot/agent.token")


def check_refusals(desk: Machine) -> None:
    desk.run("allot init other --masters m1")
    desk.run("umask 077; allot token create viewer --kind read-only >viewer.token")
    for flags, message in [
        ("--config /dev/null --master m1", "needs a token"),
        ("--config other/admin.toml", "wrong CA"),
        ("--token-file viewer.token --master 10.0.0.2", "another host name"),
    ]:
        refused = desk.attempt(f"allot {flags} status")
        assert refused.returncode == 1 and message in refused.stderr, refused


def check_python(desk: Machine, generated: Path) -> None:
    print("-- the scheduler in Python", flush=True)
    scheduler = shlex.join([sys.executable, str(CHECKOUT / "examples/python/scheduler.py")])
    desk.run("allot token create python --kind framework >python.token")
    # Two of the three must send it on to the leader.
    for master in MASTERS:
        task, state = desk.run(
            f"""PYTHONPATH={shlex.quote(str(generated))} ALLOT_MASTER={master}:5050 \
            ALLOT_CA_FILE=cluster/ca.pem ALLOT_TOKEN=$(<python.token) \
            {scheduler} echo by {master}"""
        ).split()
        assert state == "TASK_STATE_FINISHED"
        assert desk.run(f"allot logs {task}") == f"by {master}\n"


def check_renewal(desk: Machine) -> None:
    def serves_its_file(master: str) -> bool:
        served = f"ssl.get_server_certificate(('{master}', 5050))"
        pem = desk.run(shlex.join([sys.executable, "-c", f"import ssl; print({served})"]))
        return "".join(pem.split()) in "".join(desk.run(f"cat cluster/{master}/cert.pem").split())

    before = desk.run("cat cluster/m1/cert.pem")
    follow(desk, "Renewing the certificates")
    assert desk.run("cat cluster/m1/cert.pem") != before
    wait_until("the masters serve the new ones", lambda: all(map(serves_its_file, MASTERS)))


def check_upgrade(machines: dict[str, Machine], newer: Path) -> None:
    desk = machines["desk"]
    # A task's /tmp is its own.
    for name in MASTERS + AGENTS:
        machines[name].run("mkdir -m 1777 /run/all")
    script = "touch /run/all/began; until [ -e /run/all/go ]; do sleep 0.1; done; echo spared"
    run = subprocess.Popen(
        desk.command(f"allot run --cpus 0.1 --retries 0 -- sh -c '{script}'"),
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
    )
    wait_until(
        "the task runs",
        lambda: any(not machines[name].attempt("ls /run/all/began").returncode for name in AGENTS),
    )

    def pids(name: str) -> str:
        unit = "allot-master" if name in MASTERS else "allot-agent"
        return machines[name].run(f"systemctl is-active {unit}; cat /run/units/{unit}.service.pid")

    before = {name: pids(name) for name in MASTERS + AGENTS}
    desk.run(f"rm allot_*.deb; cp {shlex.quote(str(newer))} .")
    follow(desk, "Upgrading")
    for name, pid in before.items():
        assert pids(name) != pid, f"the daemon on {name} was not restarted"
        machines[name].run("touch /run/all/go")
    output, _ = run.communicate(timeout=PATIENCE)
    assert (run.returncode, output) == (0, "spared\n"), (run.returncode, output)


def main() -> None:
    scratch, package, newer, generated = (Path(word).resolve() for word in sys.argv[1:])
    shared = [CHECKOUT, package.parent, generated, Path(sys.prefix), Path(sys.base_prefix)]
    shared = [path for path in shared if not path.is_relative_to("/usr")]
    with network(["desk", *MASTERS, *AGENTS], scratch, shared) as machines:
        desk = machines["desk"]
        desk.run(f"cp {shlex.quote(str(package))} .")
        follow(desk, "1. Install the package")
        check_installation(machines["m1"])
        follow(desk, "2. Start the masters")
        follow(desk, "3. Join the agents")
        output = follow(desk, "4. Run a task")
        assert len(set(re.findall(r"hello from \d+", output))) == 4, output

        def agents() -> list[str]:
            return sorted(a["hostname"] for a in json.loads(desk.run("allot agents --json")))

        wait_until("both agents have joined", lambda: agents() == AGENTS)
        assert len(json.loads(desk.run("allot masters --json"))) == len(MASTERS)
        assert active_units(machines["m1"]) == ["allot-master"]
        check_secrets(machines)
        remove_join_token(machines)
        check_refusals(desk)
        check_python(desk, generated)
        check_renewal(desk)
        check_upgrade(machines, newer)
        wait_until(
            "both agents are back",
            lambda: json.loads(desk.run("allot status --json"))["connected_agents"] == len(AGENTS),
        )

        print("-- removal", flush=True)
        for name in ["m1", "a1"]:
            machines[name].run(
                """dpkg --purge allot; ls /var/lib/allot-*/*
                test ! -e /usr/bin/allot"""
            )
            live = machines[name].run(
                "for file in /run/units/*.pid; do cat /proc/$(<$file)/cmdline || true; done"
            )
            assert live == "", live
    print("ok")


if __name__ == "__main__":
    main()
