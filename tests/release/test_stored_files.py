"""The files that release 0.1.0 wrote still open: bundles, results and a service's data folder."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import badbatch
from badbatch.results.files import RESULT_FILES
from jobs import run_pytest
from service.harness import Server


@pytest.fixture
def stored(tmp_path):
    """A copy, so that nothing can write into the fixtures."""
    return shutil.copytree(Path(__file__).parent / "fixtures" / "0.1.0", tmp_path / "stored")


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
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout


def test_the_report_opens_and_keeps_every_field(stored):
    text = (stored / "result" / "report.json").read_text()
    report = badbatch.Report.model_validate_json(text)
    assert contains(report.model_dump(mode="json"), json.loads(text))
    assert "23" in str(report) and "23" in report._repr_html_()


def test_a_data_folder_is_served_to_the_old_token(stored):
    (report_file,) = stored.glob("data/jobs/*/*/report.json")
    files = {name: report_file.with_name(name).read_bytes() for name in RESULT_FILES}
    token = (stored / "token.txt").read_text().strip()
    with Server(stored, "--workers", 0, "--data", "data") as server:
        ada = server.client(token)
        (listed,) = ada.get("/v1/jobs").json()["jobs"]
        job = ada.get(f"/v1/jobs/{listed['id']}").json()
        assert (job["status"], job["name"]) == ("done", "saved.pt")
        assert contains(job["report"], json.loads(files["report.json"]))

        served = {name: ada.get(url).content for name, url in job["files"].items()}
        archive = zipfile.ZipFile(io.BytesIO(served.pop("reproducer.zip")))
        assert served == files == {name: archive.read(name) for name in archive.namelist()}
        assert server.user.get("/v1/jobs").json()["jobs"] == []  # the job is still ada's alone
