"""The moves that the page's tests share."""

from badbatch_api.http.examples import REPORT

PHONE = {"width": 360, "height": 740}


def report(**changes):
    return REPORT.model_copy(update=changes)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, *names, content=b"data"):
    files = [{"name": name, "mimeType": "text/plain", "buffer": content} for name in names]
    page.locator("input[type=file]").set_input_files(files)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def roles(page):
    """The role that the page shows for each listed file, by name."""
    read = "row => [row.querySelector('.name').textContent, row.querySelector('select').value]"
    return dict(page.locator(".files > li").evaluate_all(f"rows => rows.map({read})"))


def sent(page, site, label="Shrink"):
    """Presses the button, and returns the role of each file of the new job, by name."""
    with page.expect_response(lambda answer: answer.url.endswith("/v1/jobs")) as answer:
        button(page, label).click()
    assert answer.value.status == 202, answer.value.text()
    job = site.user.get("/v1/jobs").json()["jobs"][0]
    return {part["name"]: part["role"] for part in job["parts"]}
