"""One Chromium for all tests, and a new cluster for each. A console error fails its test."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

from cluster import DEADLINE, Cluster

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        program = shutil.which("chromium-headless-shell")
        assert program, "chromium-headless-shell is not on the PATH"
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def bare(tmp_path: Path) -> Iterator[Cluster]:
    """Nothing runs in it yet."""
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.stop()


@pytest.fixture
def cluster(bare: Cluster) -> Cluster:
    bare.start_master()
    bare.start_agent("one")
    return bare


@pytest.fixture
def errors() -> list[str]:
    """What the browser has complained of. A test that expects something takes it out."""
    return []


@pytest.fixture
def page(browser: Browser, bare: Cluster, errors: list[str]) -> Iterator[Page]:
    """It asks for `bare` so that it is closed first."""
    # The cluster has a CA of its own.
    context = browser.new_context(ignore_https_errors=True)
    context.set_default_timeout(DEADLINE * 1000)
    page = context.new_page()

    def note(message: ConsoleMessage) -> None:
        if message.type in ("error", "warning"):
            errors.append(message.text)

    page.on("console", note)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: errors.append(f"a dialog: {dialog.message}"))
    yield page
    context.close()
    assert errors == []
