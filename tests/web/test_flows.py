"""What a user does on the page beyond one upload: logs, folders, retries, tabs and links."""

import io
import re
import shlex
import zipfile

import torch
from playwright.sync_api import expect

from badbatch.client.remote.problem import Problem
from badbatch_api.http.examples import REPORT
from badbatch_worker.api_client import Claim
from inprocess import reduced
from service.harness import BUNDLE, WORKER
from web.test_page import button, choose, report


def parts_of_latest(site):
    job = site.user.get("/v1/jobs").json()["jobs"][0]
    return job, site.data / "jobs" / job["id"] / "parts"


def test_a_log_alone_is_explained(home, site):
    home.get_by_label("paste an error log").fill("Assertion `t >= 0 && t < n_classes` failed.")
    button(home, "Explain the log").click()
    expect(home.get_by_role("status")).to_contain_text("CrossEntropyLoss")
    assert site.user.get("/v1/jobs").json()["jobs"] == []


def test_a_folder_goes_as_a_zip_of_its_code_and_each_file_finds_its_part(home, site, tmp_path):
    for name in ("src/né t.py", "src/pkg/a.py", "src/.venv/b.py", "src/secrets.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"# {name}")
    with home.expect_file_chooser() as chooser:
        button(home, "Choose a folder").click()
    chooser.value.set_files(tmp_path / "src")
    expect(home.get_by_text("src.zip")).to_be_visible()
    choose(home, "a (1).pt", "b.pt", "config.json")
    button(home, "Shrink").click()
    command = "badbatch shrink 'a (1).pt' --code=src.zip --code=config.json --state=b.pt"
    expect(home.locator("main pre")).to_have_text(command)
    with zipfile.ZipFile(parts_of_latest(site)[1] / "code/1.zip") as archive:
        sent = {name: archive.read(name).decode() for name in archive.namelist()}
    assert sent == {name: f"# {name}" for name in ("src/né t.py", "src/pkg/a.py")}


def test_an_edited_file_is_named_and_the_refusal_outlasts_the_view(home, site, tmp_path):
    (tmp_path / "bundle.pt").write_text("before")
    other = site.submit(BUNDLE)
    home.locator("input[type=file]").set_input_files(tmp_path / "bundle.pt")
    expect(home.locator(".files")).to_contain_text("6 B")
    (tmp_path / "bundle.pt").unlink()
    button(home, "Shrink").click()
    home.locator(f"a[href='#job={other}']").click()
    expect(home.get_by_role("alert")).to_contain_text("bundle.pt has changed since you chose it")


def test_a_failed_job_speaks_of_the_page_and_runs_again_with_a_file(home, site, claim):
    remedy = "Give the file that defines it with `--code` (the part `code` over HTTP)."
    claim.end(Problem(code="missing_class", message="Net is unknown.", remedy=remedy))
    expect(home.get_by_role("alert")).to_contain_text("Give the file that defines it as code.")
    choose(home, "model-v2.py")
    button(home, "Run again").click()
    expect(home.get_by_text("Waiting for a worker")).to_be_visible()
    job, parts = parts_of_latest(site)
    assert shlex.split(job["command"])[2:] == ["bundle.pt", "--code=model-v2.py"]
    assert (parts / "bundle.pt").read_bytes() == BUNDLE[2]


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


def test_a_link_opens_the_result_until_it_is_ended(home, browser, claim):
    claim.upload("minimal.pt", io.BytesIO(b"weights"))
    claim.end(REPORT)
    button(home, "Make a link").click()
    with browser.new_context() as context:
        stranger = context.new_page()
        stranger.goto(home.get_by_label("Link").input_value())
        expect(stranger.locator(".cause")).to_have_text(REPORT.cause)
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
