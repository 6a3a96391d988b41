"""The pages of jobs and runs, as their owners use them."""

import re
import shlex

from playwright.sync_api import Page, expect

from cluster import Cluster, fits_a_phone, sign_in

SMALL = "cpus = 0.1\nmem = '32MiB'\n"
SERVICE = f"kind = 'service'\nmin_healthy = '100ms'\n{SMALL}command = 'exec sleep 600'\n"


def test_every_failed_index_leads_to_its_output_and_the_copied_command_retries_it(
    cluster: Cluster, page: Page
) -> None:
    fixed = cluster.root / "fixed"
    script = f"echo seed-$ALLOT_TASK_INDEX; test -e {fixed} -o $((ALLOT_TASK_INDEX % 2)) = 0"
    cluster.job("sweep", f"kind = 'batch'\ncount = 54\n{SMALL}command = '{script}'")
    page.goto(cluster.url())
    expect(page.locator("#troubled")).to_contain_text("27 of 54 succeeded, 27 failed")
    page.locator("#troubled").get_by_role("link", name="sweep").click()
    expect(page.locator(".grid .bad")).to_have_text([str(it) for it in range(1, 54, 2)])
    assert fits_a_phone(page)

    page.get_by_role("link", name="53 failed").click()
    expect(page.locator("#stdout")).to_have_text("seed-53")
    expect(page.locator("#attempts .narrow.quiet")).to_have_text("exit code 1")
    expect(page.locator("#attempts .narrow.quiet")).to_be_visible()
    assert fits_a_phone(page)
    index = page.url

    page.goto(cluster.url("jobs/sweep"))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy: Retry failures").click()
    fixed.touch()
    cluster.allot(*shlex.split(page.evaluate("navigator.clipboard.readText()"))[1:])
    expect(page.locator(".grid .good")).to_have_count(54)
    page.goto(index)
    expect(page.locator("#attempts .badge")).to_have_text(["finished", "failed"])


def test_ten_million_indices_open_block_by_block(cluster: Cluster, page: Page) -> None:
    job = f"kind = 'batch'\ncount = 10000000\nindices = '1234567'\n{SMALL}"
    cluster.job("vast", job + "command = 'echo the-one; exit 3'")
    page.goto(cluster.url("jobs/vast"))
    expect(page.locator(".grid a")).to_have_count(100)
    assert len(page.content()) < 64 * 1024
    for cell in ["1200000…1 failed", "1234000…1 failed", "1234500…1 failed", "1234567"]:
        page.locator(".grid .bad", has_text=cell).click()
    expect(page.locator("#stdout")).to_have_text("the-one")


def test_a_pipeline_shows_its_steps_and_one_that_cannot_start_says_why(
    cluster: Cluster, page: Page
) -> None:
    steps = "[steps.fetch]\ncommand = 'echo fetched'\n"
    steps += "[steps.train]\ncount = 2\ncommand = 'echo trained; exit $ALLOT_TASK_INDEX'\n"
    steps += "[steps.report]\ncommand = 'true'\n[on_failure]\ncommand = 'echo told'\n"
    cluster.job("nightly", f"kind = 'cron'\nschedule = '0 0 29 2 *'\n{SMALL}{steps}")
    cluster.allot("job", "restart", "nightly")
    cluster.job("huge", "kind = 'batch'\n[steps.only]\ncpus = 64\ncommand = 'true'")
    page.goto(cluster.url())
    expect(page.locator("#troubled [data-key=huge]")).to_contain_text("unschedulable")
    expect(page.locator("#troubled [data-key=nightly]")).to_contain_text("failing")
    page.goto(cluster.url("jobs/huge"))
    expect(page.get_by_role("heading", name="huge: 1 task waiting")).to_be_visible()
    expect(page.locator("#steps .badge, #runs .badge")).to_have_text(["unschedulable"] * 2)
    expect(page.locator("#runs [data-label=Took]")).not_to_contain_text(re.compile(r"\d"))
    expect(page.locator("#facts")).not_to_contain_text("Each needs")
    page.get_by_role("link", name="Its history").first.click()
    expect(page.locator("#summary")).to_contain_text("None of its tasks has ended")

    page.goto(cluster.url("jobs/nightly"))
    expect(page.locator("#steps .badge")).to_have_text(["succeeded", "failed", "blocked"])
    expect(page.locator("#facts")).to_contain_text("allot job logs nightly 1 --step train")
    assert fits_a_phone(page)
    page.locator("#steps").get_by_role("link", name="fetch").click()
    page.get_by_role("link", name="0 succeeded").click()
    expect(page.locator("#attempts tbody tr")).to_have_count(1)
    expect(page.locator("#stdout")).to_have_text("fetched")


def test_a_rollback_is_named_and_a_removed_job_never_shows_another(
    cluster: Cluster, page: Page
) -> None:
    slow = cluster.root / "slow"
    checked = SERVICE + f"health = {{ command = 'test ! -e {slow}', interval = '100ms', "
    checked += "start_period = '10m' }\n"
    cluster.job("web-canary", SERVICE)
    for release in (1, 2):
        cluster.job("web", checked + f"env = {{ RELEASE = '{release}' }}")
        page.goto(cluster.url("jobs/web"))
        expect(page.locator(".heading .badge")).to_have_text("running")
    expect(page.locator("#definition")).to_contain_text('RELEASE = "2"')
    page.locator("#revisions").get_by_role("link", name="1").click()
    expect(page.locator("#definition")).to_contain_text('RELEASE = "1"')

    cluster.job("web", checked.replace("exec sleep 600", "exit 7"))
    page.goto(cluster.url("jobs/web"))
    expect(page.locator("#notices")).to_contain_text("Revision 3 was rolled back to revision 2")
    expect(page.locator("#notices")).not_to_contain_text("Latest failure")
    expect(page.locator("#notices a")).to_have_attribute("href", re.compile(r"^/ui/tasks/web\."))
    expect(page.locator("#facts [data-key=Revision] dd")).to_have_text("2")
    expect(page.locator(".heading .badge")).to_have_text("running")

    cluster.job("web", checked + "env = { RELEASE = '4' }")
    expect(page.locator("#revisions [data-key='4']")).to_be_visible()
    expect(page.locator(".heading .badge")).to_have_text("running")
    slow.touch()
    cluster.allot("job", "rollback", "web")
    expect(page.locator("#update")).to_contain_text(re.compile("^Rollback.*back to revision 2"))
    expect(page.locator(".heading .badge")).to_have_text("rolling back")

    cluster.allot("job", "remove", "web")
    expect(page).to_have_url(cluster.url("history/web?gone=yes"))
    expect(page.locator("main")).not_to_contain_text("canary")
    # A service has no runs to link to.
    expect(page.locator("#tasks a[href*='run=']")).to_have_count(0)


def test_two_owners_jobs_of_one_name_stay_apart(
    secured: Cluster, page: Page, errors: list[str]
) -> None:
    secured.start_agent("one", token=secured.token("agents", "agent"))
    ann, bob = (secured.token(name, "framework") for name in ("ann", "bob"))
    job = f"kind = 'batch'\n{SMALL}command = 'echo $KEY; exit 1'\n"
    secured.job("sweep", job + "env = { KEY = 'anns-key' }", token=ann)
    page.goto(secured.url("jobs/sweep"))
    sign_in(page, bob)
    expect(page.get_by_role("heading", name="ann/sweep")).to_be_visible()
    expect(page.locator("#definition")).to_contain_text("(hidden)")
    assert "anns-key" not in page.content()

    secured.job("sweep", job + "count = 2\nenv = { KEY = 'bobs-key' }", token=bob)
    for name, token in [("ann", ann), ("bob", bob)]:
        secured.run(f"{name}s-run", "true", "--cpus=64", token=token)
    page.goto(secured.url("jobs"))
    rows = page.locator("#table tbody tr")
    expect(rows).to_contain_text([re.compile("ann/sweep.*1 failed"), re.compile("bob.*2 failed")])
    for query, count in [("jobs", 1), ("tasks", 2), ("history", 2), ("frameworks", 2)]:
        page.goto(secured.url(f"{query}?owner=me"))
        expect(rows).to_have_count(count)
        expect(page.locator("#table")).not_to_contain_text(re.compile("ann(s|/)"))
    page.goto(secured.url("waiting?owner=me"))
    expect(page.locator("main h2")).to_contain_text(["bobs-run"])
    expect(page.locator("main h2")).to_have_count(1)

    headers = {"authorization": f"Bearer {bob}"}
    both = page.request.get(secured.url("jobs/sweep"), headers=headers)
    assert both.status == 409
    assert re.findall(r'href="/ui/jobs/([^"]+)"', both.text()) == ["ann/sweep", "bob/sweep"]
    for path in ["history/sweep", "frameworks/sweep", "history/sweep?run=1&index=0"]:
        page.goto(secured.url(path))
        expect(page.locator(".problem a[href*=principal]")).to_have_text(["ann/sweep", "bob/sweep"])
    errors[:] = [error for error in errors if "status of 409" not in error]
    page.get_by_role("link", name="bob/sweep").click()
    expect(page.locator("#stdout")).to_have_text("bobs-key")
    page.goto(secured.url("jobs/ann/sweep"))
    expect(page.locator("#facts .commands")).to_have_count(0)
    page.goto(secured.url("jobs/bob/sweep"))
    expect(page.locator("#facts .commands")).to_contain_text("allot job restart bob/sweep")
    expect(page.locator("#definition")).to_contain_text("bobs-key")
    page.get_by_role("link", name="0 failed").click()
    expect(page.locator("#attempts tbody tr")).to_have_count(1)
    expect(page.locator("#stdout")).to_have_text("bobs-key")
    for link in ["Its tasks", "Its history", "Its events"]:
        page.goto(secured.url("jobs/ann/sweep"))
        page.get_by_role("link", name=link).first.click()
        expect(page.locator("tbody").last).to_contain_text("ann/sweep")
        expect(page.locator("main")).not_to_contain_text("bob/sweep")
