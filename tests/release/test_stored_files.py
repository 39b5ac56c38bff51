"""The files that each release wrote still open: bundles, results and a service's data folder."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import badbatch
from badbatch.live.scanning.result import ScanResult
from badbatch.output.results.files import RESULT_FILES, is_ours
from jobs import run_pytest
from service.harness import Command, Server

FIXTURES = Path(__file__).with_name("fixtures")
since_scans = pytest.mark.parametrize("stored", ["78f861a"], indirect=True)


@pytest.fixture(params=["9a08ca3", "78f861a"])
def stored(request, tmp_path):
    """A copy, so that nothing can write into the fixtures."""
    copy = shutil.copytree(FIXTURES / request.param, tmp_path / "stored")
    for archive in copy.glob("*.tar.gz"):
        shutil.unpack_archive(archive, copy)
    return copy


def contains(new, old):
    """Whether `new` has all that `old` has. It may have gained fields, at any depth."""
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


@pytest.mark.parametrize(
    ("bundle", "bad_value", "cell", "elements"),
    [
        ("saved.pt", "23", ("inputs[0]", [5, 2]), (56, 2)),
        ("captured.pt", "7", ("targets", [6]), (56, 2)),
        ("result/minimal.pt", "23", ("inputs[0]", [0, 0]), (2, 2)),
    ],
)
def test_a_bundle_shrinks_with_no_other_file(stored, bundle, bad_value, cell, elements):
    report = badbatch.shrink(stored / bundle, out=stored / "out", quiet=True)
    assert (report.outcome, report.evidence, report.test_verified) == ("shrunk", "observed", True)
    assert (report.elements.before, report.elements.after) == elements
    assert report.offenders.cells == [cell] and bad_value in report.cause
    assert ("From the nightly run." in report.notes) == (bundle != "captured.pt")


def test_the_pytest_file_passes(stored):
    done = run_pytest(stored / "result")
    assert done.returncode == 0 and " passed" in done.stdout and "SKIPPED" not in done.stdout, (
        done.stdout
    )


def test_the_report_opens_and_keeps_every_field(stored):
    text = (stored / "result" / "report.json").read_text()
    report = badbatch.Report.model_validate_json(text)
    assert contains(report.model_dump(mode="json"), json.loads(text))
    assert "23" in str(report) and "23" in report._repr_html_()


@since_scans
@pytest.mark.parametrize("bundle", ["run/bundle.pt", "first-bad-step.pt"])
def test_a_captured_bundle_still_names_its_sample(stored, bundle):
    report = badbatch.shrink(stored / bundle, out=stored / "out", quiet=True)
    assert [(each.index, each.keys) for each in report.samples] == [(13, {"path": "13.txt"})]


@since_scans
def test_the_files_of_a_run_and_a_scan_open_and_are_known_as_ours(stored):
    text = (stored / "run/scan.json").read_text()
    assert contains(ScanResult.model_validate_json(text).model_dump(), json.loads(text))
    assert all(map(is_ours, (*(stored / "run").iterdir(), stored / "first-bad-step.pt")))
    done = run_pytest(stored, "run/test_regression.py")
    assert done.returncode == 1 and "dataset[13]" in done.stdout


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_data_folder_is_served_to_the_old_token(request, stored, is_moved):
    token, data, settings = (stored / "token.txt").read_text().strip(), "data", {}
    reports = {each.parts[-3]: each for each in stored.glob("data/jobs/*/*/report.json")}
    if is_moved:
        bucket, postgres = map(request.getfixturevalue, ("bucket", "postgres"))
        data, settings = "elsewhere", bucket.variables | {"BADBATCH_STORAGE_URL": bucket.new_url()}
        settings["BADBATCH_DATABASE_URL"] = postgres.new_database()
        for says in (f"Jobs: {len(reports)}. ", "Nothing was moved"):
            with Command(stored, "move-data", "--data", "data", **settings) as move:
                assert move.process.wait() == 0 and says in move.output
    with Server(stored, "--workers", 0, "--data", data, **settings) as server:
        ada = server.client(token)
        assert {each["id"] for each in ada.get("/v1/jobs").json()["jobs"]} == reports.keys()
        assert server.user.get("/v1/jobs").json()["jobs"] == []  # they are still ada's alone
        for job_id, report in reports.items():
            files = {name: report.with_name(name).read_bytes() for name in RESULT_FILES}
            job = ada.get(f"/v1/jobs/{job_id}").json()
            assert (job["status"], job["name"]) == ("done", "saved.pt")
            assert contains(job["report"], json.loads(files["report.json"]))

            served = {name: ada.get(url).content for name, url in job["files"].items()}
            archive = zipfile.ZipFile(io.BytesIO(served.pop("reproducer.zip")))
            assert served == files == {name: archive.read(name) for name in archive.namelist()}

            again = ada.post("/v1/jobs", files={"from_job": (None, job_id)}).json()["id"]
            bundle = (report.parents[1] / "parts/bundle.pt").read_bytes()
            assert server.received(again)[1]["bundle.pt"] == bundle
        for job in ada.get("/v1/jobs").json()["jobs"]:
            ada.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    if is_moved:  # what was deleted stays so
        with Command(stored, "move-data", "--data", "data", **settings) as move:
            assert move.process.wait() == 0 and "Nothing was moved" in move.output


@since_scans
def test_a_link_still_opens_and_an_upload_goes_with_its_last_job(stored):
    token, link = ((stored / name).read_text().strip() for name in ("token.txt", "link.txt"))
    size = next(stored.glob("data/uploads/*/*")).stat().st_size
    with Server(stored, "--workers", 0, "--data", "data") as server:
        assert "23" in server.client("nobody").get(link).json()["report"]["cause"]
        ada, uploads = server.client(token), []
        for job in ada.get("/v1/jobs").json()["jobs"]:
            ada.delete(f"/v1/jobs/{job['id']}").raise_for_status()
            uploads.append(sum(x.stat().st_size == size for x in (stored / "data").rglob("*")))
    assert uploads == [1, 0] and not (stored / "data/jobs").exists()
