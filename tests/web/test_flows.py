"""What a user does on the page beyond one upload: logs, tabs, the list and links."""

import io
import re
import subprocess

import pytest
import torch
from playwright.sync_api import expect

from badbatch_api.http.examples import REPORT
from badbatch_worker.api_client import Claim
from inprocess import reduced
from service.harness import BADBATCH, BUNDLE, TOKEN, WORKER
from web.moves import button, choose, report

LABEL_LOG = "Assertion `t >= 0 && t < n_classes` failed."


def test_a_log_alone_is_explained(home, site):
    home.get_by_label("paste an error log").fill(LABEL_LOG)
    button(home, "Explain the log").click()
    expect(home.get_by_role("status")).to_contain_text("CrossEntropyLoss")
    assert site.user.get("/v1/jobs").json()["jobs"] == []


def test_an_answer_or_a_refusal_goes_with_its_log(home):
    log, answer = home.get_by_label("paste an error log"), home.locator("[role=status], .problem")
    for text, says in [(LABEL_LOG, "CrossEntropy"), ("all is well", "no error"), (LABEL_LOG, "")]:
        log.fill(text)
        expect(answer).to_have_count(0)
        button(home, "Explain the log").click()
        expect(answer).to_contain_text(says)

    choose(home, "a.log")
    button(home, "Explain the log").click()
    expect(home.get_by_role("alert")).to_contain_text("two logs")
    log.clear()
    choose(home, "b.log", content=LABEL_LOG.encode())
    button(home, "Explain the log").click()
    expect(answer).to_contain_text("CrossEntropy")


@pytest.mark.parametrize("signs_out", [True, False], ids=["signing out", "another link"])
def test_nothing_of_one_user_stays_for_the_next(home, site, signs_out):
    held = []
    home.route("**/v1/explain", lambda route: held.append(route))
    home.get_by_label("paste an error log").fill(LABEL_LOG)
    with home.expect_request("**/v1/explain"):
        button(home, "Explain the log").click()
    choose(home, "private.log")
    button(home, "Explain the log").click()
    expect(home.get_by_role("alert")).to_be_visible()

    if signs_out:
        button(home, "Sign out").click()
    create = [BADBATCH, "token", "create", "ada", "--data", site.data]
    token = TOKEN if signs_out else subprocess.check_output(create, text=True).strip()
    home.goto(f"{site.url}/#token={token}")
    with home.expect_response("**/v1/explain"):
        held[0].continue_()
    expect(home.get_by_text("No jobs yet")).to_be_visible()
    expect(home.locator("[role=status], .problem, .files li")).to_have_count(0)
    expect(home.get_by_label("paste an error log")).to_be_empty()


def test_an_edited_file_is_named_and_the_refusal_outlasts_the_view(home, site, tmp_path):
    (tmp_path / "bundle.pt").write_text("before")
    other = site.submit(BUNDLE)
    home.locator("input[type=file]").set_input_files(tmp_path / "bundle.pt")
    expect(home.locator(".files")).to_contain_text("6 B")
    (tmp_path / "bundle.pt").unlink()
    button(home, "Shrink").click()
    home.locator(f"a[href='#job={other}']").click()
    expect(home.get_by_role("alert")).to_contain_text("bundle.pt has changed since you chose it")


def test_a_new_tab_is_signed_in_and_signs_out_with_the_first(home, claim):
    expect(home.locator("header")).to_contain_text("Signed in as default")
    other = home.context.new_page()
    other.goto(home.url)
    expect(button(other, "Cancel")).to_be_visible()
    button(home, "Sign out").click()
    expect(other.get_by_label("Token")).to_be_visible()


def test_the_list_gives_causes_and_groups_one_failure(home, site, claim):
    claim.end(report(fingerprint="aa"))
    for fingerprint in ("bb", "aa"):
        Claim.take(claim.client, site.submit(BUNDLE), WORKER).end(report(fingerprint=fingerprint))
    expect(home.locator("#jobs > ul > li > a .gist")).to_have_text([REPORT.cause] * 2)
    expect(home.locator("#jobs summary")).to_have_text("1 earlier job with this failure")


def test_the_count_of_a_failure_covers_the_jobs_that_are_not_loaded(home, site, claim):
    claim.end(report(fingerprint="bb"))
    for _ in range(23):
        Claim.take(claim.client, site.submit(BUNDLE), WORKER).end(report(fingerprint="aa"))
    home.reload()
    home.get_by_text("22 earlier jobs with this failure").click()
    button(home, "Show more of them").click()
    expect(home.locator("#jobs details a:visible")).to_have_count(22)
    button(home, "Show older jobs").click()
    expect(home.locator("#jobs > ul > li")).to_have_count(2)


def test_a_link_opens_what_its_preview_showed_until_it_is_ended(home, site, browser, claim):
    claim.upload("minimal.pt", io.BytesIO(b"weights"))
    claim.end(REPORT)
    button(home, "Preview the link").click()
    preview = home.get_by_role("group", name="Preview")
    expect(preview).to_contain_text("the files that were uploaded")
    assert site.job(claim.job_id)["share"] is None
    button(home, "Make a link").click()
    with browser.new_context() as context:
        stranger = context.new_page()
        stranger.goto(home.get_by_label("Link", exact=True).input_value())
        expect(stranger.locator(".cause")).to_have_text(REPORT.cause)
        assert stranger.locator("main").text_content() == preview.text_content()
        whole = context.request.get(f"{stranger.url}/files/report.json").text()
        assert home.locator("details pre").text_content() == whole
        expect(stranger.get_by_role("button")).to_have_text(["report.json"])
        button(home, "End the link").click()
        expect(button(home, "Make a link")).to_be_visible()
        stranger.reload()
        expect(stranger.get_by_role("alert")).to_contain_text("opens nothing")


def test_a_mask_is_drawn_with_its_offending_pixels(home, claim):
    masks = torch.zeros(3, 128, 96).long()
    masks[1, 100:104, 10:12] = 255
    model, loss = torch.nn.Conv2d(1, 2, 1), torch.nn.CrossEntropyLoss()
    found = reduced(model, torch.rand(3, 1, 128, 96), targets=masks, loss_fn=loss)
    claim.end(report(picture=found.picture))
    pixel = "(c, at) => [...c.getContext('2d').getImageData(...at, 1, 1).data]"
    image = home.get_by_role("img", name="targets[1]")
    assert image.evaluate(pixel, [5, 50])[0] > 200 > image.evaluate(pixel, [5, 40])[0]


def test_an_innocent_batch_has_no_picture_and_no_jargon(home, claim):
    claim.end(report(offenders=None, notes=["Add the error's text with `--log`."]))
    expect(home.locator(".cause")).to_be_visible()
    expect(home.locator(".map")).to_have_count(0)
    assert not re.search("guard|control|trial|--", home.locator("main").inner_text(), re.IGNORECASE)
