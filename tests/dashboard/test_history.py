"""The pages that read the archive."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import Page, expect

from cluster import MARKUP, Cluster, wait_for

SMALL = ["--cpus=0.1", "--mem=32MiB"]


@pytest.fixture
def forgetful(bare: Cluster) -> Cluster:
    bare.flags = ["--task-history=3"]
    bare.start_master()
    bare.start_agent("one")
    return bare


def run_to_end(cluster: Cluster, name: str, script: str, *flags: str, token: str = "") -> str:
    """Returns the id of its first task."""
    cluster.run(name, script, *SMALL, *flags, token=token)
    cluster.processes[name].wait(60)
    return str(cluster.listing("history", f"--job={name}")[0]["id"])


def forget(cluster: Cluster, task: str, *flags: str, token: str = "") -> None:
    """Runs tasks as the same tenant, until only the archive has `task`."""
    run_to_end(cluster, "filler", "true", "-n6", *flags, token=token)
    wait_for("the core to forget", lambda: all(it["id"] != task for it in cluster.listing("tasks")))


def test_usage_agrees_with_the_command_and_leads_to_history(cluster: Cluster, page: Page) -> None:
    cluster.allot("run", "--name=big", "--role=eng", "--cpus=3", "--mem=2GiB", "--", "sleep", "2")
    [row] = cluster.listing("usage", "--by=role", "--since=2d")
    for query, name in [("", "eng"), ("?by=job&per=week", "big"), ("?by=agent", "one")]:
        page.goto(cluster.url(f"usage{query}"))
        cells = page.locator(f"#table [data-key={name}] td").all_inner_texts()
        assert cells[1] == "1"
        assert float(cells[2]) == pytest.approx(row["allocated_cpu_seconds"] / 3600, abs=1e-4)
        gib_hours = row["allocated_mem_byte_seconds"] / 2**30 / 3600
        assert float(cells[4]) == pytest.approx(gib_hours, abs=1e-4)
        expect(page.locator("#cpus .legend li")).to_have_text([f"{name} {cells[2]}"])
        expect(page.locator("#mem .piece").last).to_be_visible()
        expect(page.locator("#gpus")).to_have_count(0)
    expect(page.locator(".heading")).to_contain_text("last 30 days, in UTC")
    page.get_by_role("link", name="one", exact=True).click()
    expect(page.locator("#table tbody tr")).to_contain_text(["big"])


def test_history_filters_by_time_reason_and_exit_code_and_has_pages(
    forgetful: Cluster, page: Page
) -> None:
    three = run_to_end(forgetful, "three", "exit 3")
    run_to_end(forgetful, "four", "exit 4", "--role=eng/web")
    run_to_end(forgetful, "many", "true", "-n50")
    rows = page.locator("#table tbody tr")
    page.goto(forgetful.url("history"))
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_contain_text(["exit code 4", "exit code 3"])

    page.get_by_label("Exit code").fill("3")
    page.get_by_label("Since").fill("yesterday")
    page.get_by_role("button", name="Apply").click()
    expect(rows).to_have_count(1)
    expect(rows).to_have_attribute("data-key", three)
    hour_ago = f"{datetime.now(UTC) - timedelta(hours=1):%Y-%m-%dT%H:%M}"
    for query, count in [
        ("state=failed&reason=exited&agent=one", 2),
        ("role=eng", 1),
        ("job=three", 1),
        ("reason=out_of_memory", 0),
        ("until=1h", 0),
        ("since=2999-01-01", 0),
        # The same time of day is an hour ago in one zone, and hours ahead in the other.
        (f"job=three&since={hour_ago}", 1),
        (f"job=three&since={hour_ago}&zone=America/New_York", 0),
    ]:
        response = page.goto(forgetful.url(f"history?{query}"))
        assert response and (response.status, rows.count()) == (200, count), query

    page.goto(forgetful.url("events?kind=task&q=failed"))
    expect(rows).to_contain_text(["four", "three"])
    page.goto(forgetful.url("events?q=finished"))
    expect(rows).to_have_count(50)
    page.goto(forgetful.url("events?kind=task"))
    latest = set(rows.evaluate_all("rows => rows.map(it => it.dataset.key)"))
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#pager-before a").first).to_have_attribute("href", "/ui/events?kind=task")
    older = set(rows.evaluate_all("rows => rows.map(it => it.dataset.key)"))
    assert (len(latest), len(older), latest & older) == (50, 50, set())


def test_a_run_has_a_page_after_its_job_is_removed_and_the_master_restarted(
    forgetful: Cluster, page: Page
) -> None:
    job = "kind = 'batch'\ncount = 4\nretries = 0\ncpus = 0.5\n"
    forgetful.job("sweep", job + "command = 'test $ALLOT_TASK_INDEX != 2'")
    page.goto(forgetful.url("jobs/sweep"))
    expect(page.locator("#runs .badge")).to_have_text("failed")
    page.locator("#runs").get_by_role("link", name="1", exact=True).click()
    expect(page.get_by_role("heading", name="sweep, run 1")).to_be_visible()

    forgetful.allot("job", "remove", "sweep")
    wait_for("the job to go", lambda: forgetful.listing("job", "list") == [])
    forgetful.end("master")
    forgetful.start_master()
    wait_for("the leader", lambda: page.request.get(page.url).ok)
    page.reload()
    expect(page.locator("#facts [data-key=Succeeded] dd")).to_have_text("3 of 4")
    expect(page.locator("#failed")).to_have_text("Failed indices: 2")
    expect(page.locator("#summary")).to_contain_text("4 tasks: 1 failed, 3 finished")
    expect(page.locator("#summary [data-key=CPUs]")).to_contain_text("asked for 0.5")
    expect(page.locator("#tasks tbody tr")).to_have_count(4)
    page.get_by_role("link", name="Only the failed").click()
    expect(page.locator("#tasks tbody tr")).to_have_count(1)

    expect(page.locator(".grid .good")).to_have_text(["0", "1", "3"])

    page.goto(forgetful.url("history"))
    page.get_by_role("link", name="run 1").first.click()
    page.get_by_role("link", name="2 failed").click()
    expect(page.locator("#attempts tbody tr")).to_contain_text(["exit code 1"])
    page.goto(forgetful.url("events?kind=job"))
    expect(page.locator("#table .badge")).to_have_text(["run failed", "run started"])


def test_an_archived_task_keeps_its_page_and_says_why_its_files_went(
    forgetful: Cluster, page: Page
) -> None:
    good = run_to_end(forgetful, "good", "echo fine")
    bad = run_to_end(forgetful, "bad", f"echo '{MARKUP}'; exit 3")
    forget(forgetful, bad)
    page.goto(forgetful.url(f"tasks/{bad}"))
    expect(page.locator("#notices")).to_have_text("Failed. Exited with code 3.")
    expect(page.locator("#stdout")).to_have_text(MARKUP)
    page.locator("#facts").get_by_role("link", name="bad", exact=True).click()
    expect(page.locator("#notices")).to_contain_text("This is its history")
    expect(page.locator("#summary")).to_contain_text("1 task: 1 failed")

    # The archive fetches the output in the background. That shows only without the agent.
    def has_tail() -> bool:
        forgetful.end("one")
        if "last 16 KiB" in page.request.get(forgetful.url(f"tasks/{bad}")).text():
            return True
        forgetful.start_agent("one")
        return False

    wait_for("the end of the output", has_tail)
    forgetful.allot("agent", "gone", "one", "--force")
    page.goto(forgetful.url(f"tasks/{bad}"))
    expect(page.locator("#output .notice")).to_contain_text(f"The files of task {bad} went at")
    expect(page.locator("#stdout")).to_have_text(MARKUP)
    page.goto(forgetful.url(f"tasks/{good}"))
    expect(page.locator("#output .empty")).to_contain_text(f"The files of task {good} went at")


def test_a_frameworks_token_cannot_read_anothers_archived_output(bare: Cluster, page: Page) -> None:
    bare.secure()
    bare.flags.append("--task-history=3")
    bare.start_master()
    bare.start_agent("one", token=bare.token("agents", "agent"))
    owner, other = (bare.token(it, "framework") for it in ("ann", "bob"))
    task = run_to_end(bare, "private", "echo said-$((6 * 7)); exit 1", token=owner)
    forget(bare, task, token=owner)

    def seen_by(token: str) -> str:
        headers = {"authorization": f"Bearer {token}"}
        return page.request.get(bare.url(f"tasks/{task}"), headers=headers).text()

    wait_for("the owner's output", lambda: "said-42" in seen_by(owner))
    refused = seen_by(other)
    assert "does not belong to bob" in refused
    assert "said-42" not in refused


def test_without_an_archive_the_new_pages_say_so_and_the_old_ones_work(
    bare: Cluster, page: Page
) -> None:
    bare.flags = ["--without-archive"]
    bare.start_master()
    bare.start_agent("one")
    bare.allot("run", "--name=plain", "--", "echo", "hello")
    for name in ["usage", "history", "history/plain"]:
        response = page.request.get(bare.url(name))
        assert (response.status, "masters are upgraded" in response.text()) == (503, True), name
    page.goto(bare.url("events?kind=task&q=finished"))
    page.locator("#table a").click()
    expect(page.locator("#stdout")).to_have_text("hello")
