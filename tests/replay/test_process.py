"""The process logic, through real engines, against doubles that behave as CUDA does."""

import functools

import cuda_doubles
import torch
from cuda_doubles import Hungry, Lookup, TwoAsserts, Unchecked, WideGrid

import jobs

IDS = torch.tensor([1, 12, 3, 4, 15, 6])
shrink = functools.partial(jobs.shrink, device="cpu")  # also on a host with a GPU


def test_an_assert_is_seen_through_cublas_and_told_from_another_on_its_line(tmp_path):
    result = shrink({"model": TwoAsserts(), "inputs": torch.tensor([-1, 2, 3, 300])}, tmp_path)
    report = result.report
    assert (report.failure.kind, report.failure.op) == ("device_assert", "assert(bin < size)")
    assert result.minimal["inputs"].tolist() == [300]
    assert [failure.op for failure in report.other_failures] == ["assert(bin >= 0)"]
    assert report.restarts > 0
    assert report.test_verified
    assert "Assertion `bin < size` failed" in result.test_file


def test_a_refused_launch_keeps_the_process(tmp_path):
    result = shrink({"model": WideGrid(), "inputs": torch.ones(20)}, tmp_path)
    assert (result.report.failure.kind, result.report.restarts) == ("launch_limit", 0)
    assert len(result.minimal["inputs"]) == cuda_doubles.MAX_GRID + 1


def test_out_of_memory_keeps_the_process_and_shrinks_to_its_threshold(tmp_path):
    result = shrink({"model": Hungry(), "inputs": torch.ones(5000)}, tmp_path)
    assert (result.report.failure.kind, result.report.restarts) == ("out_of_memory", 0)
    assert len(result.minimal["inputs"]) == cuda_doubles.MEMORY + 1
    assert result.report.test_verified


def test_a_failure_with_a_rule_is_searched_in_one_process(tmp_path):
    log = tmp_path / "processes"
    report = shrink({"model": Lookup(log), "inputs": IDS}, tmp_path).report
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
    bundle = {"model": "cuda_doubles:starts_cuda", "model_kwargs": {"log": str(log)}, "inputs": IDS}
    result = shrink(bundle, tmp_path, code=[cuda_doubles.__file__])
    assert result.minimal["inputs"].tolist() == [12]
    assert "SpawnProcess" in log.read_text()
    assert (result.report.evidence, result.report.test_verified) == ("observed", True)
