"""Signing in, and what the cookie does and does not open."""

import pytest
from playwright.sync_api import Page, expect

from cluster import Cluster


@pytest.fixture
def secured(bare: Cluster) -> Cluster:
    bare.secure()
    bare.start_master()
    return bare


def token(cluster: Cluster, name: str, kind: str) -> str:
    return cluster.allot("token", "create", name, f"--kind={kind}")


def sign_in(page: Page, text: str) -> None:
    page.get_by_label("Token").fill(text)
    page.keyboard.press("Enter")


def test_a_token_signs_in_until_sign_out_or_its_end(
    secured: Cluster, page: Page, errors: list[str]
) -> None:
    reader, wanted = token(secured, "reader", "read-only"), secured.url("tasks?q=a&state=live")
    page.goto(wanted)
    for wrong, why in [
        (reader[:20], "malformed or cut short"),
        (f"allot.{'0' * 12}.{'0' * 48}", "does not know the token"),
        (token(secured, "agents", "agent"), "kind agent may not"),
    ]:
        sign_in(page, wrong)
        expect(page.get_by_role("alert")).to_contain_text(why)
    errors[:] = [error for error in errors if "status of 403" not in error]
    sign_in(page, f" {reader} ")
    expect(page).to_have_url(wanted)
    expect(page.get_by_role("banner")).to_contain_text("reader")

    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Strict")
    assert reader.split(".")[2] not in cookie["value"]

    # A link on another site comes without the cookie, and still needs no second sign-in.
    page.goto(f"data:text/html,<a href='{secured.url('roles')}'>shared</a>")
    page.get_by_text("shared").click()
    expect(page.get_by_role("heading", name="Roles")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []
    sign_in(page, reader)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    secured.allot("token", "revoke", reader.split(".")[1])
    expect(page.get_by_label("Token")).to_be_visible()

    brief = token(secured, "brief", "read-only")
    sign_in(page, brief)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    secured.allot("token", "expire", brief.split(".")[1], "--in=1s")
    expect(page.get_by_label("Token")).to_be_visible()


def test_even_an_admins_cookie_opens_only_the_pages(secured: Cluster, page: Page) -> None:
    admin = token(secured, "boss", "admin")
    page.goto(secured.url())
    sign_in(page, admin)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    [cookie] = page.context.cookies()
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


def test_a_frameworks_token_sees_only_its_own_output(secured: Cluster, page: Page) -> None:
    secured.start_agent("one", token=token(secured, "agents", "agent"))
    tokens = {name: token(secured, name, "framework") for name in ("mine", "theirs")}
    for name, text in tokens.items():
        secured.run(name, "echo said-$((6 * 7)); exec sleep 600", "--cpus=1", token=text)
    page.goto(secured.url(f"tasks/{secured.task_of('mine')}"))
    sign_in(page, tokens["mine"])
    expect(page.locator("#output")).to_contain_text("said-42")
    page.goto(secured.url(f"tasks/{secured.task_of('theirs')}"))
    expect(page.locator("#output")).to_contain_text("does not belong to mine")
    assert "said-42" not in page.content()
