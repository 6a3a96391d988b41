"""A task's whole output, and its files."""

from playwright.sync_api import Page, expect

from cluster import MARKUP, Cluster, fits_a_phone


def finished(cluster: Cluster, script: str) -> str:
    """Runs it, and gives the address of its task's page."""
    cluster.run("work", script, "--cpus=1")
    return cluster.url(f"tasks/{cluster.task_of('work', 'finished')}")


def test_output_reads_as_on_a_terminal_and_all_of_it_can_be_searched_and_saved(
    cluster: Cluster, page: Page
) -> None:
    escapes = r"\033]0;a title\007see \033]8;;https://a.example\033\\the link\033]8;;\033\\\n"
    script = f"printf '{escapes}' >&2; seq 100000; head -c 60000 /dev/zero | tr '\\0' x; echo; echo"
    page.goto(finished(cluster, script))
    expect(page.locator("#stderr")).to_have_text("see the link")
    expect(page.locator("#stdout")).to_contain_text("x" * 30_000)
    assert fits_a_phone(page)

    page.get_by_role("link", name="Read and search all").first.click()
    lines = [str(it) for it in range(1, 100_001)] + ["x" * 60_000]
    read = page.locator("#text").inner_text().split()
    while page.locator("a[rel=next][href]").count():
        page.goto(
            cluster.url().removesuffix("/ui/") + str(page.get_attribute("[rel=next]", "href"))
        )
        read += page.locator("#text").inner_text().split()
    assert read == lines

    page.get_by_label("Search for words").fill("777")
    page.keyboard.press("Enter")
    found = page.locator("#output td code")
    wanted = [it for it in lines if "777" in it]
    expect(found).to_have_text(wanted[:200])
    page.get_by_role("link", name="Search further").click()
    expect(found).to_have_text(wanted[200:])
    page.locator("#output td a").last.click()
    expect(page.locator("#match")).to_have_text(wanted[-1])
    expect(page.locator("#match")).to_be_in_viewport()
    first, second = page.locator("#text").inner_text().split()[:2]
    assert int(first) + 1 == int(second)

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == "\n".join(lines) + "\n\n"


def test_files_can_be_browsed_and_saved_and_never_run(cluster: Cluster, page: Page) -> None:
    name = ' a "b" #é&.html'
    script = f"mkdir out; echo '{MARKUP}' >'out/{name}'; seq 500000 >big; ln -s big link; :>empty"
    task = finished(cluster, script)
    page.goto(task)
    page.get_by_role("link", name="Its files").click()
    expect(page.locator("[data-key=link] a")).to_have_count(0)
    with page.expect_download() as download:
        page.locator("[data-key=big]").get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "big"
    assert download.value.path().read_text() == "".join(f"{it}\n" for it in range(1, 500_001))

    page.get_by_role("link", name="out/").click()
    page.get_by_role("link", name=".html").click()
    expect(page.locator("#text")).to_have_text(MARKUP)
    assert fits_a_phone(page)
    address = page.url.replace("/files?", "/files/download?")
    headers = page.request.get(address).headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"].startswith("attachment;")
    assert headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in headers["content-security-policy"]

    assert page.request.get(f"{task}/files/download?path=empty").body() == b""
    for path in ["link", "out", "missing", "..", "out/../../x", ""]:
        assert page.request.get(f"{task}/files/download?path={path}").status in (400, 403, 404), (
            path
        )
