"""The pages, as an operator uses them."""

import json
import re
from datetime import datetime, timedelta
from http.client import HTTPConnection, HTTPResponse

from playwright.sync_api import Page, expect

from cluster import DEADLINE, MARKUP, PHONE, Cluster

SECTIONS = ["", "waiting", "roles", "frameworks", "agents", "jobs", "tasks", "events"]
SECTIONS += ["history", "usage"]


def test_a_waiting_task_leads_to_its_reason_and_a_running_one_to_its_logs(
    cluster: Cluster, page: Page
) -> None:
    page.goto(cluster.url())
    expect(page.locator("#waiting")).to_contain_text("Nothing is waiting")
    page.evaluate("window.isFirstLoad = true")
    go = cluster.root / "go"
    # Far more than the tail, then a line when told, then the end when told.
    script = f"seq 100000; until rm {go} 2>&-; do sleep 0.1; done; echo later; echo oops >&2"
    script += f"; until rm {go} 2>&-; do sleep 0.1; done; exit 3"
    cluster.run("hog", script, "--cpus=3", "--role=eng/web", "--env=KEY=hush-hush")
    task = cluster.task_of("hog")
    cluster.run("late", "true", "--cpus=2", "--role=eng/etl")

    expect(page.locator("#capacity [data-key=cpus]")).to_contain_text("75% used of 4")
    shares = page.locator("#shares")
    expect(shares.locator("[data-key='eng/web']")).to_contain_text("75%50%above")
    expect(shares.locator("[data-key='eng/etl']")).to_contain_text("0%50%below, waiting")
    assert page.evaluate("window.isFirstLoad")

    # With the last cpu taken, the free memory is of no use.
    cluster.run("rest", "exec sleep 600", "--cpus=1", "--mem=1GiB", "--role=eng/web")
    expect(page.locator("#capacity [data-key=mem]")).to_contain_text("of that stranded")

    page.locator("#waiting a.reason").click()
    expect(page.get_by_role("heading", name="late: 1 task waiting for")).to_be_visible()
    cause = cluster.listing("explain", "late")["demands"][0]["causes"][0]
    expect(page.get_by_role("cell", name=cause["remedy"])).to_be_visible()

    page.get_by_role("link", name="Tasks", exact=True).click()
    page.locator(f"[data-key='{task}'] a").first.click()
    expect(page.locator("#stdout")).to_contain_text("99999\n100000\n")
    assert len(page.locator("#stdout").inner_text()) <= 32 * 1024
    go.touch()
    expect(page.locator("#stderr")).to_have_text("oops")
    expect(page.locator("#stdout").get_by_text("later")).to_be_visible()
    unseen = "log => log.scrollHeight - log.scrollTop - log.clientHeight"
    assert page.locator("#stdout").evaluate(unseen) < 8
    go.touch()
    expect(page.locator("#notices")).to_have_text("Failed. Exited with code 3.")
    expect(page.locator("#history b")).to_have_text(["declared", "launched", "running", "failed"])
    assert "hush-hush" not in page.content()


def test_markup_stays_text_on_every_page_and_none_is_wider_than_a_phone(
    cluster: Cluster, page: Page
) -> None:
    cluster.allot("agent", "cordon", "one", f"--reason={MARKUP}")
    cluster.start_agent("two", "--attributes=note:<b>bold</b>")
    task = f"""command = "echo '{MARKUP}'; exec sleep 600"\nlabels = {{ note = '{MARKUP}' }}"""
    cluster.job("web", f"kind = 'service'\ncount = 1\nrole = 'eng/web'\n{task}")
    framework = cluster.listing("job", "status", "web")["framework"]
    task = cluster.task_of(framework)
    quoting = {
        f"tasks/{task}": MARKUP,
        f"tasks/{task}/output?q=%22%3E{MARKUP}": "No line matches",
        f"tasks/{task}/files": "sandbox",
        "jobs/web?revision=1": MARKUP,
        "": MARKUP,
        "agents/one": MARKUP,
        "agents/two": "note=<b>bold</b>",
        "agents": "note=<b>bold</b>",
        "events": MARKUP,
        f"history?job=%22%3E{MARKUP}": "No ended task matches",
        f"tasks?framework={MARKUP}&q=%22%3E{MARKUP}": MARKUP,
    }
    others = [*SECTIONS, "roles/eng", "roles/eng/web", f"frameworks/{framework}", "jobs/web"]
    page.set_viewport_size(PHONE)
    for name in {*quoting, *others}:
        response = page.goto(cluster.url(name))
        assert response and response.ok, name
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        expect(page.locator("main")).to_contain_text(quoting.get(name, ""))
        assert page.locator("main :is(img, script, [style], code b)").count() == 0, name
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
    page.goto(cluster.url(f"tasks/{task}"))
    expect(page.locator("#stdout")).to_have_text(MARKUP)


def test_search_works_by_keyboard_survives_updates_and_can_be_shared(
    cluster: Cluster, page: Page
) -> None:
    cluster.allot("run", "--name=many", "-n55", "--cpus=0.1", "--mem=32MiB", "--", "true")
    page.goto(cluster.url("tasks"))
    rows = page.locator("#table tbody tr")
    expect(rows).to_have_count(50)
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    page.get_by_role("link", name="Next").press("Enter")
    expect(rows).to_have_count(5)

    expect(page.locator("#live")).to_be_visible()
    page.keyboard.type("/NEEDLE")
    expect(page.locator("#table")).to_have_text("No task matches.")
    expect(page).to_have_url(cluster.url("tasks?q=NEEDLE"))
    cluster.run("needle", "sleep 600", "--cpus=1")
    expect(rows).to_have_count(1)
    expect(page.locator("#q")).to_be_focused()
    expect(page.locator("#q")).to_have_value("NEEDLE")

    link = rows.locator("a").first
    link.focus()
    focused = link.get_attribute("href")
    cluster.allot("run", "--name=needle-2", "--cpus=1", "--", "true")
    expect(rows).to_contain_text(["needle-2", "needle"])
    assert page.evaluate("document.activeElement.getAttribute('href')") == focused
    page.get_by_label("Show").select_option("running")
    expect(rows).to_have_count(1)
    page.goto(page.url)
    assert rows.count() == 1


def test_a_revocation_shows_its_reason_and_an_update_its_progress(
    bare: Cluster, page: Page
) -> None:
    bare.flags = ["--revoke-after=200ms"]
    bare.start_master()
    bare.start_agent("one")
    bare.allot("role", "set", "prod", "--guarantee=cpus:2")
    bare.run("filler", "exec sleep 600", "--cpus=4", "--role=spare")
    bare.task_of("filler")
    service = "kind = 'service'\ncount = 2\nrole = 'prod'\ncpus = 1\ncommand = 'exec sleep 600'\n"
    service += "min_healthy = '100ms'\n"
    bare.job("web", service)
    page.goto(bare.url("events?kind=revocation"))
    row = page.locator("tr", has_text="filler loses").first
    expect(row).to_contain_text("reason: guarantee")

    page.goto(bare.url("jobs"))
    expect(page.locator("[data-key=web]")).to_contain_text("100%")
    # Its first batch never counts as up, so the update stays under way.
    bare.job("web", service + "health = { command = 'false', start_period = '10m' }")
    page.get_by_role("link", name="web", exact=True).click()
    expect(page.locator("#update")).to_contain_text("0 of 2 instances up on revision 2")
    expect(page.locator("#instances").get_by_text("outdated")).to_have_count(1)

    bare.allot("job", "rollback", "web")
    expect(page.locator("#notices")).to_contain_text("Revision 2 was rolled back to revision 1")
    expect(page.locator("#revisions [data-key='2']")).to_contain_text("abandoned")


def test_a_page_says_when_it_is_stale_and_recovers(
    bare: Cluster, page: Page, errors: list[str]
) -> None:
    bare.start_master()
    page.goto(bare.url().removesuffix("ui/"))
    expect(page.locator("#capacity")).to_contain_text("No agent is connected")
    expect(page.locator("#masters")).to_contain_text(f"{bare.address}leader")
    bare.end("master")
    expect(page.get_by_role("status")).to_contain_text("The master does not answer")
    bare.start_master()
    expect(page.locator("#masters")).to_contain_text("epoch 2")
    expect(page.get_by_role("status")).to_be_empty()
    errors[:] = [error for error in errors if "Failed to load resource" not in error]


def test_a_bad_address_is_explained(bare: Cluster, page: Page) -> None:
    bare.start_master()
    for name, status, text in [
        ("nowhere", 404, "no page at this address"),
        ("tasks/nope", 404, "No task has the id or name"),
        ("agents/nope", 404, "No agent has the id or name"),
        ("frameworks/nope", 404, "No framework has the id or name"),
        ("roles/nope", 404, "has no settings"),
        ("jobs/nope", 404, "nope"),
        ("history/nope", 404, "no ended task or run"),
        ("history/nope?run=3", 404, "no run 3"),
        ("history/nope?run=x", 400, "use a number from 1"),
        ("history?since=monday", 400, "use a time ago such as 7d"),
        ("history?since=1d&until=2d", 400, "must be earlier than until"),
        ("history?exit_code=x", 400, "use a whole number"),
        ("history?reason=boredom", 400, "out_of_memory"),
        ("history?role=a%20b", 400, "Invalid role"),
        ("history?before=x", 400, "page token"),
        ("history?since=today&zone=Mars", 400, "use a name such as"),
        ("history?job=ann/x&principal=bob", 400, "does not belong to bob"),
        ("jobs/ann/", 404, "no job named"),
        ("tasks/nope/output?stream=stdin", 400, "use stdout, stderr"),
        ("tasks/nope/output?line=-1", 400, "use a whole number"),
        ("tasks/nope/files/download?path=a", 404, "No task has the id or name"),
        ("tasks?sort=colour", 400, "use latest, oldest"),
        ("events?before=x", 400, "event id"),
        ("usage?per=year", 400, "use day, week"),
        ("roles/a%20b", 400, "Invalid role"),
        ("tasks/%ff", 400, "not UTF-8"),
        ("tasks?state=asleep", 400, "use all, live"),
        ("tasks?page=-1", 400, "use a number from 1"),
        ("tasks?q=" + "a" * 3000, 400, "longer than 2048 bytes"),
        ("tasks?state=LIVE&page=999&other=1", 200, "No task has been launched"),
    ]:
        response = page.request.get(bare.url(name))
        assert (response.status, text in response.text()) == (status, True), name


def test_the_demo_prints_its_address_and_has_something_on_every_page(
    bare: Cluster, page: Page
) -> None:
    command = ["allot", "dev", "--demo", "--agents=3", "--listen=127.0.0.1:0"]
    address = bare.spawn("dev", r"dashboard is at (\S+)\n", *command)[1]
    for name, text in [
        ("", "fits no agent"),
        ("roles", "vision"),
        ("frameworks/notebooks", "is rescinded"),
        ("agents?q=rack=r1", "1 agent."),
        ("jobs", "storefront"),
        ("tasks?state=running", "etl-"),
    ]:
        page.goto(address + name)
        expect(page.locator("main")).to_contain_text(text)


def test_the_overview_counts_a_role_once_and_names_a_guarantee_and_a_closed_agent(
    cluster: Cluster, page: Page
) -> None:
    cluster.allot("revocation", "off")
    for name, cpus, role in [("own", 1, "eng"), ("site", 1, "eng/web"), ("first", 2, "ops")]:
        cluster.run(name, "exec sleep 600", f"--cpus={cpus}", f"--role={role}")
        cluster.task_of(name)
    cluster.listing("role", "set", "ops", "--guarantee=cpus:3")
    cluster.run("second", "true", "--cpus=1", "--role=ops")
    page.goto(cluster.url())
    shares = page.locator("#shares")
    expect(shares.locator("[data-key=ops]")).to_contain_text("50%50%below its guarantee")
    expect(shares.locator("[data-key=eng]")).to_contain_text("and its sub-roles")
    expect(shares.locator("[data-key='eng/web']")).to_have_count(0)

    cluster.allot("agent", "cordon", "one")
    expect(page.locator("#capacity [data-key=mem]")).to_contain_text("closed")
    expect(page.locator("#waiting")).to_contain_text("blocked no agent that suits it takes tasks")


def test_a_limit_a_reservation_and_a_missing_enforcement_are_named(
    cluster: Cluster, page: Page
) -> None:
    cluster.listing("role", "set", "q", "--limit=cpus:1.5")
    cluster.run("held", "exec sleep 600", "-n2", "--cpus=1", "--role=q/k")
    task = cluster.task_of("held")
    hostname = cluster.listing("agents")[0]["hostname"]
    cluster.listing("reserve", hostname, "--role=r", "--resources=cpus:2")
    page.goto(cluster.url())
    expect(page.locator("#shares [data-key='q/k']")).to_contain_text("at its limit")
    expect(page.locator("#capacity [data-key=cpus]")).to_contain_text("2 of that stranded")
    page.goto(cluster.url(f"tasks/{task}"))
    expect(page.locator("main")).to_contain_text("enforces no limit on memory")


def test_the_overview_names_closed_and_lost_agents(bare: Cluster, page: Page) -> None:
    bare.flags = ["--agent-timeout=2s", "--lost-after=2s"]
    bare.start_master()
    for name in ["node-1", "node-10"]:
        bare.start_agent(name)
    bare.allot("agent", "cordon", "node-10", "--reason=a bad fan")
    bare.processes["node-1"].kill()
    page.goto(bare.url())
    expect(page.locator("#closed [data-key=node-10]")).to_contain_text("cordoneda bad fan")
    expect(page.locator("#closed [data-key=node-1]")).to_contain_text("lost")
    assert page.request.get(bare.url("agents/node-1")).status == 404
    bare.start_agent("node-1")
    expect(page.locator("#closed [data-key=node-1]")).to_have_count(0)


def test_gpus_measured_use_sorting_and_local_time(cluster: Cluster, page: Page) -> None:
    page.goto(cluster.url("agents"))
    expect(page.locator("#table")).not_to_contain_text("GPUs")
    cluster.start_agent("two", resources="cpus:4;mem:4GiB;gpus:2")
    cluster.run("train", "exec sleep 600", "--cpus=1", "--gpus=1")
    cluster.task_of("train")
    cluster.run("big", "exec sleep 600", "--cpus=3")
    cluster.task_of("big")
    expect(page.locator("#table tr", has_text="two")).to_contain_text(re.compile(r"1 of 2.*iB mem"))
    page.goto(cluster.url("agents/two"))
    expect(page.locator("#measured [data-key=mem]")).to_be_visible()

    page.set_viewport_size(PHONE)
    page.goto(cluster.url("tasks"))
    rows = page.locator("#table tbody tr")
    expect(rows).to_contain_text(["big", "train"])
    page.get_by_label("Sort by").select_option("gpus")
    expect(rows).to_contain_text([re.compile(r"train.*1 gpus", re.S), "big"], use_inner_text=True)

    page.goto(cluster.url("events?kind=agent"))
    clock = page.locator("time.clock").last
    utc = datetime.fromisoformat(clock.get_attribute("datetime") or "")
    expect(clock).to_contain_text(f"{utc + timedelta(hours=5, minutes=30):%H:%M:%S}")
    page.get_by_role("button", name="Use UTC").click()
    page.reload()
    expect(clock).to_contain_text(f"{utc:%H:%M:%S}")


def test_a_mesos_framework_and_its_task_have_pages(cluster: Cluster, page: Page) -> None:
    def call(body: dict[str, object], stream: str = "") -> HTTPResponse:
        connection = HTTPConnection(cluster.address, timeout=DEADLINE)
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        headers |= {"Mesos-Stream-Id": stream} if stream else {}
        connection.request("POST", "/api/v1/scheduler", json.dumps(body), headers)
        return connection.getresponse()

    info = {"user": "root", "name": f"Spark {MARKUP}"}
    with call({"type": "SUBSCRIBE", "subscribe": {"framework_info": info}}) as events:
        while (event := json.loads(events.read(int(events.readline()))))["type"] != "OFFERS":
            pass
        [offer] = event["offers"]["offers"]
        task = {
            "name": MARKUP,
            "task_id": {"value": "stage-1"},
            "agent_id": offer["agent_id"],
            "command": {"value": "echo from-mesos; exec sleep 600"},
            "resources": [
                {"name": name, "type": "SCALAR", "scalar": {"value": value}}
                for name, value in [("cpus", 1), ("mem", 64)]
            ],
        }
        launch = {"type": "LAUNCH", "launch": {"task_infos": [task]}}
        accept = {"offer_ids": [offer["id"]], "operations": [launch]}
        body = {"type": "ACCEPT", "framework_id": offer["framework_id"], "accept": accept}
        assert call(body, events.headers["Mesos-Stream-Id"]).status == 202

        page.goto(cluster.url())
        expect(page.locator("#waiting")).to_contain_text("take open offers")
        page.goto(cluster.url("frameworks"))
        page.locator("#table tr", has_text="Mesos").get_by_role("link").first.click()
        expect(page.locator("#facts [data-key=API] dd")).to_have_text("Mesos")
        page.get_by_role("link", name="1 live").click()
        page.get_by_role("link", name=MARKUP).click()
        expect(page.locator("#stdout")).to_contain_text("from-mesos")
        page.get_by_role("link", name="Its files").click()
        expect(page.locator(".crumb")).to_have_text(MARKUP)
