"""When trial processes are kept, replaced and started anew."""

import torch

import misbehaving
from badbatch.hooks.internals import LATE_IMPORT
from jobs import shrink
from misbehaving import LoggedLookup, Unchecked

IDS = torch.tensor([1, 12, 3, 4, 15, 6])


def test_a_failure_with_a_rule_is_searched_in_one_process(tmp_path):
    log = tmp_path / "processes"
    report = shrink({"model": LoggedLookup(log), "inputs": IDS}, tmp_path).report
    assert len(set(log.read_text().split()[: report.trials])) == 1
    assert (report.restarts, report.evidence) == (0, "observed")


def test_a_result_that_only_the_guard_refuses_is_searched_again_without_it(tmp_path):
    result = shrink({"model": Unchecked(fatal=2), "inputs": IDS}, tmp_path)
    assert result.minimal["inputs"].tolist() == [12, 15]
    assert result.report.failure.kind == "illegal_memory_access"
    assert result.report.evidence == "observed"


def test_a_batch_that_only_the_guard_refuses_is_predicted(tmp_path):
    result = shrink({"model": Unchecked(fatal=99), "inputs": IDS}, tmp_path)
    assert result.minimal["inputs"].tolist() == [12]
    assert result.report.evidence == "predicted"


def test_trial_processes_load_for_themselves_when_loading_has_spoiled_fork(tmp_path):
    log = tmp_path / "loaders"
    bundle = {
        "model": "misbehaving:starts_threads",
        "model_kwargs": {"log": str(log)},
        "inputs": IDS,
    }
    result = shrink(bundle, tmp_path, code=[misbehaving.__file__])
    assert result.minimal["inputs"].tolist() == [12]
    assert "serving" in log.read_text()
    assert (result.report.evidence, result.report.test_verified) == ("observed", True)


def test_what_a_step_imports_late_is_imported_once_for_all_later_processes(tmp_path):
    log = tmp_path / "importers"
    bundle = {"model": misbehaving.ImportsLate(log, LATE_IMPORT), "inputs": IDS}
    report = shrink(bundle, tmp_path).report
    assert (report.evidence, report.test_verified) == ("observed", True)
    assert len(log.read_text().split()) == 1
