from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from badbatch_worker.api_client import Claim, connect
from service.harness import BUNDLE, PATIENCE, TOKEN, WORKER, WORKER_TOKEN, Server, need

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A server with no worker, so that the test decides what becomes of a job."""
    with Server(tmp_path_factory.mktemp("site"), "--workers", 0) as server:
        yield server


# Playwright runs an event loop in this thread, which must be gone before other folders' tests.
@pytest.fixture(scope="module")
def browser():
    chromium = need("chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A new tab. A script error or a breach of the page's policy fails the test."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture
def home(page, site):
    """The tab, signed in as a user with no jobs."""
    for job in site.user.get("/v1/jobs?limit=200").json()["jobs"]:
        site.user.delete(f"/v1/jobs/{job['id']}")
    page.goto(f"{site.url}/#token={TOKEN}")
    return page


@pytest.fixture
def claim(home, site):
    """A running job that the tab is showing, with the test as its worker."""
    with closing(connect(site.url, WORKER_TOKEN)) as client:
        claim = Claim.take(client, site.submit(BUNDLE), WORKER)
        home.goto(f"{site.url}/#job={claim.job_id}")
        yield claim
