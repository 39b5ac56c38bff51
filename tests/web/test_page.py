"""The web page, in Chromium."""

import io

import pytest
import torch
from playwright.sync_api import expect

import translation_vocab
from badbatch.client.remote.problem import Problem
from badbatch.contract.failure import Failure
from badbatch.contract.report import Elements, KeptAxis, Offenders, Progress, Sample
from badbatch.output import summary
from badbatch_api.http.examples import REPORT
from service.harness import BUNDLE, TOKEN, Server
from web.moves import PHONE, button, choose, fits, report, roles

MARKUP = "<img src=x onerror=alert(1)><b>bold"


def axis(name, dim, size, *kept):
    return KeptAxis(name=name, dims=[dim], size=size, kept=list(kept))


def test_from_the_printed_link_to_a_real_result(page, tmp_path):
    torch.save(translation_vocab.build(), tmp_path / "bundle.pt")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with Server(tmp_path, "--device", "cpu", BADBATCH_TOKEN="") as server:
        link, token = server.expect(r"(http\S+#token=(\w+))\n").groups()
        page.goto(link)
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        assert page.url == f"{server.url}/"

        files = [tmp_path / "bundle.pt", translation_vocab.__file__]
        page.locator("input[type=file]").set_input_files(files)
        button(page, "Shrink").click()
        expect(page.locator(".cause")).to_contain_text("inputs[0][37, 21, 0] is 8003")
        expect(page.locator(".evidence")).to_contain_text("Observed on cpu")
        expect(page.locator(".close-up th.on")).to_have_text(["21", "37"])
        expect(page.locator(".close-up .kept .offender")).to_have_count(1)
        expect(page.get_by_role("img", name="From 9,792 to 3 elements")).to_be_visible()

        expect(page.locator(".source")).to_contain_text("def test_model")
        button(page, "Copy").click()
        expect(button(page, "Copied")).to_be_visible()
        with page.expect_download() as download:
            button(page, "Download").click()
        assert download.value.suggested_filename == "test_reproducer.py"
        assert download.value.path().read_text() == page.evaluate("navigator.clipboard.readText()")
    assert all(url.startswith(server.url) and token not in url for url in requested)


def test_a_configured_token_stays_out_of_the_log(site):
    assert TOKEN not in site.output


def test_a_wrong_token_then_the_right_one_by_keyboard(page, site):
    page.goto(f"{site.url}/#token=wrong%E2%82%AC")
    expect(page.get_by_role("alert")).to_contain_text("did not accept that token")
    page.keyboard.type(f"{TOKEN}\n")
    button(page, "Sign out").press("Enter")
    page.reload()
    expect(page.get_by_label("Token")).to_be_focused()


def test_a_dropped_bundle_waits_is_cancelled_and_is_deleted(home, site):
    expect(home.locator(".drop")).to_be_visible()
    dragged = home.evaluate_handle(
        """names => {
            const dragged = new DataTransfer();
            for (const name of names) dragged.items.add(new File(["data"], name));
            return dragged;
        }""",
        [MARKUP, "model.py", "train.log"],
    )
    home.dispatch_event(".drop", "drop", {"dataTransfer": dragged})
    home.get_by_label(f"What {MARKUP} is").select_option("bundle")
    assert roles(home) == {MARKUP: "bundle", "model.py": "code", "train.log": "log"}
    button(home, "Shrink").press("Enter")
    expect(home.get_by_text("No worker is alive")).to_be_visible()
    expect(home.locator(".layout .name")).to_have_text([MARKUP, MARKUP])
    button(home, "Cancel").press("Enter")
    expect(home.get_by_text("It was stopped before")).to_be_visible()

    address = home.url
    home.on("dialog", lambda dialog: dialog.accept())
    button(home, "Delete").press("Enter")
    expect(home.get_by_text("No jobs yet")).to_be_visible()
    home.goto(address)
    expect(home.get_by_role("alert")).to_contain_text("You have no job with that id")


def test_a_refused_form_says_why_and_can_be_mended(home):
    button(home, "Shrink").click()
    expect(home.get_by_role("alert")).to_contain_text("no bundle yet")
    choose(home, "bundle.pt")
    home.get_by_text("More options").click()
    home.get_by_label("Device").fill(MARKUP)
    button(home, "Shrink").click()
    expect(home.get_by_role("alert")).to_contain_text(MARKUP)
    home.get_by_label("Device").fill("cuda")
    button(home, "Shrink").click()
    expect(home.get_by_text("No GPU worker is alive")).to_be_visible()


def test_an_upload_shows_its_progress_and_can_be_cancelled(home, site):
    choose(home, "bundle.pt")
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 10_000}
    home.context.new_cdp_session(home).send("Network.emulateNetworkConditions", slow)
    weights = {"name": "w.safetensors", "mimeType": "text/plain", "buffer": bytes(2 << 20)}
    home.locator("input[type=file]").set_input_files(weights)
    button(home, "Shrink").click()
    expect(home.get_by_text("of 2.0 MiB")).to_be_visible()
    button(home, "Cancel upload").click()
    expect(button(home, "Shrink")).to_be_enabled()
    assert site.user.get("/v1/jobs").json()["jobs"] == []


def test_progress_is_live_and_a_cancel_keeps_the_best(home, claim):
    claim.heartbeat(Progress(phase="shrinking", trials=7, elements=1234))
    expect(home.locator(".figures strong")).to_have_text(["1,234", "7"])
    expect(home.locator("[aria-current=step]")).to_have_text("shrinking")
    button(home, "Cancel").click()
    expect(home.locator("h1")).to_contain_text("Stopping")
    claim.end(report(minimal=False))
    expect(home.get_by_text("This is its best so far")).to_be_visible()


def test_the_page_outlasts_a_lost_connection(home, claim):
    expect(button(home, "Cancel")).to_be_visible()
    home.context.set_offline(True)
    expect(home.get_by_role("alert")).to_contain_text("does not answer")
    claim.end(REPORT)
    home.context.set_offline(False)
    expect(home.locator("h1")).to_have_text(REPORT.cause)
    expect(home.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize(
    ("ending", "says"),
    [
        (Problem(code="bad_bundle", message=MARKUP, remedy=f"`{MARKUP}`"), "could not be run"),
        (report(outcome="not_reproduced", cause=MARKUP, notes=[MARKUP]), "did not reproduce"),
        (report(outcome="too_flaky", cause=MARKUP, rate=0.02), "about 2% of runs"),
        (report(evidence="predicted", cause=MARKUP * 9), "fails only on CUDA"),
        (report(evidence=None, cause=MARKUP), "Unconfirmed"),
        (report(chain=[MARKUP], likely_fix="Resize it.", fix_tested=True), "Tried: the step"),
        (report(samples=[Sample(index=201, row=3, keys={"path": MARKUP})]), "index 201, in row 3"),
    ],
    ids=["failed", "not reproduced", "too flaky", "predicted", "unconfirmed", "fix", "sample"],
)
def test_each_ending_fits_a_phone_and_shows_markup_as_text(home, claim, ending, says):
    home.set_viewport_size(PHONE)
    claim.upload("test_reproducer.py", io.BytesIO(MARKUP.encode() * 9))
    claim.end(ending)
    expect(home.locator("main")).to_contain_text(says)
    expect(home.locator("main")).to_contain_text(MARKUP)
    expect(home.locator("main img, main b")).to_have_count(0)
    assert fits(home)


@pytest.mark.parametrize(
    ("source", "failure"),
    [
        ({"file": "tokens.bin", "offset": 0}, Failure("FloatingPointError")),
        (
            {"table": "docs", "row": 0, "column": "ids", "offset": 16},
            Failure("x", "op", "0", "a:1"),
        ),
        ({"table": "texts", "row": 83}, Failure("out_of_memory", line="train.py:9")),
    ],
    ids=["file", "cell", "record"],
)
def test_the_page_says_what_the_terminal_says(home, claim, source, failure):
    sample = Sample(index=None, row=1, source=source, made_by="interpolate at a.py:12 makes 11.65")
    left = "this failure is then gone, and the batch goes on to fail in aten.gather"
    fix = {"likely_fix": "Clamp it.", "fix_falls_short": left}
    found = report(samples=[sample], failure=failure, call="f(x)", test_expects="fixed", **fix)
    claim.upload("test_reproducer.py", io.BytesIO(b"pass"))
    claim.end(found)
    said = dict(summary.lines(found))
    for label in ("Where", "Call", "Sample", "Made by", "Likely fix", "Whole batch", "Control"):
        expect(home.locator(".verdict")).to_contain_text(said[label])
    expect(home.locator("main")).to_contain_text("cannot see a fix in __init__")


def test_one_cell_of_65536_rows_can_be_seen(home, claim):
    axes = [
        axis("batch", "inputs[0]:0", 65536, (49152, 49153)),
        axis("length", "inputs[0]:1", 4096, (1024, 1025)),
    ]
    offenders = Offenders(count=1, rows=[49152], cells=[("inputs[0]", [49152, 1024])])
    claim.end(report(axes=axes, offenders=offenders, elements=Elements(before=1 << 28, after=1)))
    whole, mark = (home.locator(each).bounding_box() for each in (".map", ".map .offender"))
    assert min(mark["width"], mark["height"]) >= 5
    assert (mark["y"] - whole["y"]) / whole["height"] == pytest.approx(0.75, abs=0.03)
    assert (mark["x"] - whole["x"]) / whole["width"] == pytest.approx(0.25, abs=0.03)
    expect(home.locator(".close-up th.on")).to_have_text(["49152", "1024"])


def test_rows_past_the_listed_offenders_do_not_look_healthy(home, claim):
    claim.end(report(offenders=Offenders(count=3, rows=[21, 40, 41], cells=REPORT.offenders.cells)))
    expect(home.locator(".legend")).to_contain_text("1 of 3 shown")
    expect(home.locator(".map .bad-row")).to_have_count(2)


ROWS = axis("batch", "targets:0", 512, (340, 341))


@pytest.mark.parametrize(
    ("axes", "offenders", "marks"),
    [
        ([ROWS], Offenders(count=1, rows=[340], cells=[("targets", [340])]), 1),
        (
            [axis("items of row 340", "inputs.ids:0", 9, (2, 3)), ROWS],
            Offenders(count=2, rows=[7, 340], cells=[("inputs.ids", [60]), ("inputs.ids", [6479])]),
            2,
        ),
        ([ROWS], Offenders(count=1, cells=[("targets", [340])]), 1),
    ],
    ids=["one axis", "ragged", "no row"],
)
def test_a_batch_without_positions_is_a_strip(home, claim, axes, offenders, marks):
    claim.end(report(axes=axes, offenders=offenders))
    expect(home.locator(".flat .map .kept")).to_have_count(1)
    expect(home.locator(".map .offender")).to_have_count(marks)
    expect(home.locator(".close-up th.on").last).to_have_text("340")


def test_older_jobs_are_a_click_away(home, site):
    for _ in range(21):
        site.submit(BUNDLE)
    button(home, "Show older jobs").click()
    expect(home.locator("#jobs li a")).to_have_count(21)


def test_the_colours_follow_the_system(home):
    def brightness(scheme):
        home.emulate_media(color_scheme=scheme)
        colour = home.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0])

    assert brightness("dark") < 50 and brightness("light") > 200


def test_the_docs_page_shows_the_description(page, site):
    page.goto(f"{site.url}/docs")
    expect(page.get_by_role("heading", name="POST /v1/jobs", exact=True)).to_be_visible()
    for words in ("model_kwargs", "too_many_jobs", REPORT.cause):
        expect(page.locator("main")).to_contain_text(words)
    expect(page.locator("main")).not_to_contain_text("undefined")


def test_only_the_pages_own_files_are_served_and_under_its_policy(site):
    stranger = site.client()
    assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]
    assert stranger.get("/page/..%2Fserve.py").status_code == 404
