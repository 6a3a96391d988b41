"""Signing in, and what the cookie does and does not open."""

import re
import time
from urllib.parse import urlencode

from playwright.sync_api import Page, expect

from cluster import Cluster, session_cookie, sign_in, wait_for


def handover(page: Page) -> str:
    """The fragment with which the page would follow the leader."""
    cookies = {it["name"]: it["value"] for it in page.context.cookies(page.url)}
    ticket = page.locator("main").get_attribute("data-ticket")
    return "#" + urlencode({"ticket": ticket, "receipt": cookies["__Host-allot-receipt"]})


def test_a_token_signs_in_until_sign_out_or_its_end(
    secured: Cluster, page: Page, errors: list[str]
) -> None:
    reader, wanted = secured.token("reader", "read-only"), secured.url("tasks?q=a&state=live")
    page.goto(wanted)
    for wrong, why in [
        (reader[:20], "malformed or cut short"),
        (f"allot.{'0' * 12}.{'0' * 48}", "does not know the token"),
        (secured.token("agents", "agent"), "kind agent may not"),
    ]:
        sign_in(page, wrong)
        expect(page.get_by_role("alert")).to_contain_text(why)
    errors[:] = [error for error in errors if "status of 403" not in error]
    sign_in(page, f" {reader} ")
    expect(page).to_have_url(wanted)
    expect(page.get_by_role("banner")).to_contain_text("reader")

    cookie = session_cookie(page)
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Strict")
    assert reader.split(".")[2] not in cookie["value"]

    # A link on another site comes without the cookie, and still needs no second sign-in.
    page.goto(f"data:text/html,<a href='{secured.url('roles')}'>shared</a>")
    page.get_by_text("shared").click()
    expect(page.get_by_role("heading", name="Roles")).to_be_visible()

    elsewhere = {"cookie": f"{cookie['name']}={cookie['value']}"}
    old_handover = handover(page)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []
    expect(page.locator("#ended")).to_be_hidden()
    assert page.request.get(wanted, headers=elsewhere, max_redirects=0).status == 303
    page.goto(secured.url() + old_handover)
    expect(page.get_by_role("status")).to_contain_text("could not be brought to this master")
    assert (page.context.cookies(), "#" in page.url) == ([], False)
    errors[:] = [error for error in errors if "status of 403" not in error]
    sign_in(page, reader)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()

    # A handover replaces the session that this host has, and leaves no entry to go back to.
    readers_handover = handover(page)
    page.goto(secured.url("sign-in"))
    sign_in(page, secured.token("other", "read-only"))
    expect(page.get_by_role("banner")).to_contain_text("other")
    entries = page.evaluate("history.length")
    page.goto(secured.url("roles") + readers_handover, wait_until="commit")
    expect(page.get_by_role("banner")).to_contain_text("reader")
    expect(page).to_have_url(secured.url("roles"))
    assert page.evaluate("history.length") == entries + 1

    secured.allot("token", "revoke", reader.split(".")[1])
    expect(page.get_by_role("status")).to_contain_text("its token has expired or was revoked")

    brief = secured.token("brief", "read-only")
    sign_in(page, brief)
    expect(page.get_by_role("heading", name="Roles")).to_be_visible()
    secured.allot("token", "expire", brief.split(".")[1], "--in=1s")
    expect(page.get_by_role("status")).to_contain_text("its token has expired or was revoked")

    # The next morning, the browser has dropped the cookie and kept its receipt.
    page.context.clear_cookies(name="__Host-allot")
    page.clock.set_fixed_time(time.time() + 13 * 3600)
    page.goto(wanted)
    expect(page.get_by_role("status")).to_contain_text("Your sign-in expired at")


def test_a_page_follows_the_leader_to_another_hostname_and_stays_signed_in(
    bare: Cluster, page: Page, errors: list[str]
) -> None:
    members = bare.start_group()
    reader = bare.token("reader", "read-only")
    first = bare.listing("status")["leader"]
    follower = next(member for member in members if member != first)
    wait_for("a redirect", lambda: page.request.get(f"https://{follower}/ui/").ok)
    page.goto(f"https://{follower}/ui/?from=follower")
    sign_in(page, reader)
    expect(page).to_have_url(f"https://{first}/ui/?from=follower")
    until = session_cookie(page)["expires"]

    bare.processes[first].kill()
    bare.end(first)
    expect(page.locator(f"#masters [data-key='{first}']")).to_contain_text("unreachable")
    expect(page.locator("#notices")).to_contain_text("1 master in trouble")
    second = bare.listing("status")["leader"]
    expect(page).to_have_url(f"https://{second}/ui/?from=follower")
    expect(page.get_by_role("banner")).to_contain_text("reader")
    assert abs(session_cookie(page)["expires"] - until) < 5

    # So does a page that does not refresh itself.
    bare.start_member(first)
    page.goto(f"https://{second}/ui/history?job=x")
    bare.end(second)
    expect(page).to_have_url(re.compile(rf"https://(?!{second})[^/]+/ui/history\?job=x$"))
    expect(page.get_by_role("heading", name="History")).to_be_visible()

    # Signing out on this master also ends the cookie that the browser has for the one before.
    [left] = [it for it in page.context.cookies(f"https://{second}/") if it["httpOnly"]]
    shown, here = {"cookie": f"{left['name']}={left['value']}"}, page.url
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.request.get(here, headers=shown, max_redirects=0).status == 303
    errors[:] = [error for error in errors if "Failed to load resource" not in error]


def test_even_an_admins_cookie_opens_only_the_pages(secured: Cluster, page: Page) -> None:
    admin = secured.token("boss", "admin")
    page.goto(secured.url())
    sign_in(page, admin)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    cookie = session_cookie(page)
    page.goto("about:blank")
    page.context.clear_cookies()
    shown = {"cookie": f"{cookie['name']}={cookie['value']}"}

    def status(method: str, path: str, headers: dict[str, str]) -> int:
        address = f"https://{secured.address}{path}"
        return page.request.fetch(address, method=method, headers=headers, max_redirects=0).status

    assert status("GET", "/ui/tasks", shown) == 200
    assert status("GET", "/ui/tasks", {}) == 303
    assert status("GET", "/ui/tasks", {"authorization": f"Bearer {admin}"}) == 200
    assert status("GET", "/ui/tasks", {"authorization": f"Bearer {cookie['value']}"}) == 401
    assert status("GET", "/ui/tasks", {**shown, "origin": "https://elsewhere.invalid"}) == 403
    assert status("POST", "/ui/sign-out", {"origin": "https://elsewhere.invalid"}) == 403
    for method, path in [
        ("POST", "/ui/tasks"),
        ("GET", "/metrics"),
        ("GET", "/master/state"),
        ("POST", "/api/v1"),
        ("GET", "/discovery/prometheus"),
        ("GET", "/allot.v1.Operator/GetStatus"),
        ("POST", "/allot.v1.Operator/GetStatus"),
    ]:
        assert status(method, path, shown) == 401, path

    secured.end("master")
    secured.start_master()
    assert status("GET", "/ui/tasks", shown) == 200


def test_output_and_files_obey_the_rules_of_logs_and_cp(secured: Cluster, page: Page) -> None:
    secured.start_agent("one", token=secured.token("agents", "agent"))
    tokens = {name: secured.token(name, "framework") for name in ("mine", "theirs")}
    script = "echo said-$((6 * 7)) >result; cat result; exec sleep 600"
    secured.run("mine", script, "--cpus=1", token=tokens["mine"])
    task = f"tasks/{secured.task_of('mine')}"
    page.goto(secured.url(task))
    sign_in(page, tokens["mine"])
    expect(page.locator("#output")).to_contain_text("said-42")

    tokens["reader"] = secured.token("reader", "read-only")
    tokens["admin"] = secured.environment["ALLOT_TOKEN"]
    output = ["", "/output", "/output?q=said", "/output/download"]
    files = ["/files?path=result", "/files/download?path=result"]
    for name, allowed, refusal in [
        ("mine", output + files, ""),
        ("admin", output + files, ""),
        ("reader", output, "may not read a task"),
        ("theirs", [], "does not belong to theirs"),
    ]:
        for part in output + files:
            headers = {"authorization": f"Bearer {tokens[name]}"}
            text = page.request.get(secured.url(task + part), headers=headers).text()
            assert ("said-42" in text) == (part in allowed), (name, part)
            assert part in allowed or refusal in text, (name, part)
            if not part:
                offered = [it in text for it in ("Its files", "allot kill", "allot logs -f")]
                assert offered == [not refusal, not refusal, bool(allowed)], name
