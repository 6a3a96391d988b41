"""One Chromium for all tests, and a new cluster for each. A console error fails its test."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

from cluster import DEADLINE, HOSTS, Cluster

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture(scope="session")
def credentials(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The CA and the masters' certificates of every secured cluster."""
    made = tmp_path_factory.mktemp("credentials")
    masters = ",".join(["127.0.0.1", *HOSTS])
    subprocess.run(["allot", "init", made, f"--masters={masters}"], check=True)
    return made


@pytest.fixture(scope="session")
def browser(credentials: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    """It trusts the CA in the way that the manual describes, and checks certificates."""
    home = tmp_path_factory.mktemp("home")
    store = home / ".pki/nssdb"
    store.mkdir(parents=True)
    ca = credentials / "ca.pem"
    certutil = ["certutil", "-d", f"sql:{store}"]
    subprocess.run([*certutil, "-N", "--empty-password"], check=True)
    subprocess.run([*certutil, "-A", "-t", "C,,", "-n", "allot", "-i", ca], check=True)
    # For `page.request`, which does not go through the browser.
    os.environ["NODE_EXTRA_CA_CERTS"] = str(ca)
    with sync_playwright() as playwright:
        program = shutil.which("chromium-headless-shell")
        assert program, "chromium-headless-shell is not on the PATH"
        yield playwright.chromium.launch(executable_path=program, env={"HOME": str(home)})


@pytest.fixture
def bare(tmp_path: Path, credentials: Path) -> Iterator[Cluster]:
    """Nothing runs in it yet."""
    cluster = Cluster(tmp_path, credentials)
    yield cluster
    cluster.stop()


@pytest.fixture
def cluster(bare: Cluster) -> Cluster:
    bare.start_master()
    bare.start_agent("one")
    return bare


@pytest.fixture
def secured(bare: Cluster) -> Cluster:
    bare.secure()
    bare.start_master()
    return bare


@pytest.fixture
def errors() -> list[str]:
    """What the browser has complained of. A test that expects something takes it out."""
    return []


@pytest.fixture
def page(browser: Browser, bare: Cluster, errors: list[str]) -> Iterator[Page]:
    """It asks for `bare` so that it is closed first."""
    context = browser.new_context(timezone_id="Asia/Kolkata")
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
