import ast
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch

import misbehaving
from badbatch.output.results.files import RESULT_FILES
from jobs import run_pytest, shrink, shrink_case
from misbehaving import Lookup, NeedsItsWeights, RaisesText, WarnsThenAborts

SOURCE = Path(inspect.getfile(misbehaving)).read_text()
BAD_IDS = torch.tensor([[1, 2, 3], [4, 10, 6]])


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    return shrink({"model": Lookup(), "inputs": (BAD_IDS,)}, tmp_path_factory.mktemp("lookup"))


def alone(result, folder, lookup_becomes=None):
    folder.mkdir(exist_ok=True)
    shutil.copy(result.out / "test_reproducer.py", folder)
    if lookup_becomes:
        (folder / "misbehaving.py").write_text(SOURCE.replace("self.table(ids)", lookup_becomes))
    return run_pytest(folder).stdout


def test_the_report_keeps_the_contract(tmp_path):
    result = shrink_case("translation_vocab", tmp_path)
    report = json.loads((result.out / "report.json").read_text())
    assert sorted(path.name for path in result.out.iterdir()) == sorted(RESULT_FILES)
    assert (
        report["cause"] == "inputs[0][37, 21, 0] is 8003; source_words (Embedding) takes 0 to 7999"
    )
    assert report["axes"][0] == {
        "name": "batch",
        "dims": ["inputs[0]:1", "inputs[1]:1", "inputs[2]:0"],
        "size": 64,
        "kept": [[21, 22]],
    }
    assert report["elements"] == {"before": 9792, "after": 3}
    assert (report["version"], report["outcome"], report["evidence"]) == (1, "shrunk", "observed")
    assert (report["minimal"], report["test_verified"], report["restarts"]) == (True, True, 0)
    assert report["cause"] in (result.out / "report.md").read_text()
    assert result.minimal["inputs"][2].tolist() == [1]  # the lengths followed their axis


def test_minimal_keeps_the_keys_and_the_weights(lookup):
    uploaded = torch.load(lookup.out.parent / "bundle.pt", weights_only=False)
    assert lookup.minimal.keys() == uploaded.keys()
    assert torch.equal(lookup.minimal["model"].table.weight, uploaded["model"].table.weight)


def test_the_test_file_runs_alone_and_shows_its_input(lookup, tmp_path):
    assert "2 passed" in alone(lookup, tmp_path)
    assert "2 passed" in alone(lookup, tmp_path, "self.table(ids)")
    assert "torch.tensor([[10]])" in lookup.test_file
    assert ast.get_docstring(ast.parse(lookup.test_file)).startswith(lookup.report.cause)


def test_the_test_file_fails_once_the_fault_is_cured(lookup, tmp_path):
    output = alone(lookup, tmp_path, "self.table(ids.clamp(max=9))")
    assert "test_model FAILED" in output
    assert "DID NOT RAISE" in output


def test_the_test_file_fails_on_another_error(lookup, tmp_path):
    assert "did not match" in alone(lookup, tmp_path, "ids[5]")


def test_expect_fixed_makes_a_regression_test(tmp_path):
    result = shrink({"model": Lookup(), "inputs": (BAD_IDS,)}, tmp_path, expect="fixed")
    assert result.report.test_verified
    assert "test_model FAILED" in alone(result, tmp_path / "before")
    assert "2 passed" in alone(result, tmp_path / "after", "self.table(ids.clamp(max=9))")


def test_weights_that_matter_and_do_not_fit_are_read_from_minimal(tmp_path):
    torch.manual_seed(0)
    model = NeedsItsWeights()
    with torch.no_grad():
        model.scores.weight[:, 50] += 10
    result = shrink({"model": model, "inputs": torch.arange(30)}, tmp_path)
    assert result.report.test_verified and result.report.test_needs_minimal
    assert len(result.test_file) < 50_000
    assert "1 passed, 1 skipped" in alone(result, tmp_path / "alone")
    shutil.copy(inspect.getfile(misbehaving), result.out)
    assert "2 passed" in run_pytest(result.out).stdout


def test_the_test_file_leaves_no_temporary_folder_even_after_a_crash(tmp_path, monkeypatch):
    bundle = {"model": WarnsThenAborts(), "inputs": torch.tensor([1, 7])}
    result = shrink(bundle, tmp_path, redact=True)  # so that the file embeds the code
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    assert "mkdtemp" in result.test_file
    assert "1 passed" in run_pytest(result.out).stdout and not list(temporary.iterdir())


def test_users_text_stays_text(tmp_path):
    text = "\"\"\"'''\\\n\x1b[2J<img src=x> ``` \x00 raise SystemExit"
    bundle = {"model": RaisesText(text), "inputs": ({text: torch.ones(5)},)}
    result = shrink(bundle, tmp_path)
    assert result.report.test_verified
    prose = (result.out / "report.md").read_text().split("````")[::2]
    assert all("<img" not in part.replace("\\<", "") for part in prose)
