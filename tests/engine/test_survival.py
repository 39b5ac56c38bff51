"""The search stays on its failure, whatever a trial does to its process."""

from dataclasses import replace

import torch

from badbatch.processes.supervisor import EngineProcess
from jobs import request_for, run_pytest, shrink, shrink_case
from misbehaving import (
    CountsInAGlobal,
    FailsOnce,
    FailsThreeWays,
    Hangs,
    SlowThenWrong,
    WarnsThenAborts,
)


def test_a_sticky_error_costs_a_process_and_never_blames_a_healthy_row(tmp_path):
    result = shrink_case("sticky_error", tmp_path)
    assert result.minimal["inputs"][0].tolist() == [[300]]
    assert result.report.failure.kind == "device_assert"
    assert result.report.restarts > 0
    assert "inputs[0][45, 19] = 300" in result.report.cause


def test_a_signal_is_a_failure_with_a_line_and_a_test_that_spares_the_suite(tmp_path):
    result = shrink_case("hard_crash", tmp_path)
    failure = result.report.failure
    assert (failure.kind, failure.op, failure.line) == ("crash", "SIGABRT", "hard_crash.py:21")
    assert result.kept("batch") == [9, 70]
    assert "1 passed" in run_pytest(result.out).stdout


def test_a_hang_is_a_failure(tmp_path):
    result = shrink({"model": Hangs(), "inputs": torch.tensor([0, 1, 2, 7])}, tmp_path, budget=40)
    assert result.report.failure.kind == "hang"
    assert result.minimal["inputs"].tolist() == [7]
    assert result.report.test_verified


def test_a_slow_step_is_no_hang_once_a_cut_batch_gives_a_real_error(tmp_path):
    ids = torch.zeros(64, dtype=torch.long).index_fill(0, torch.tensor([1]), 12)
    report = shrink({"model": SlowThenWrong(), "inputs": ids}, tmp_path, budget=40).report
    assert report.cause == "inputs[1] is 12; table (Embedding) takes 0 to 9"
    assert any("took too long" in note for note in report.notes)


def test_an_earlier_warning_does_not_decide_the_kind_of_a_crash(tmp_path):
    result = shrink({"model": WarnsThenAborts(), "inputs": torch.tensor([1, 7])}, tmp_path)
    assert result.report.failure.kind == "crash"


def test_a_hang_or_an_exit_on_the_way_is_another_failure(tmp_path):
    result = shrink({"model": FailsThreeWays(), "inputs": torch.tensor([1, 2, 0, 3])}, tmp_path)
    assert result.minimal["inputs"].tolist() == [3]
    assert {failure.kind for failure in result.report.other_failures} == {"hang", "crash"}


def test_state_outside_the_model_cannot_fake_a_result(tmp_path):
    result = shrink({"model": CountsInAGlobal(), "inputs": torch.arange(20)}, tmp_path)
    assert len(result.minimal["inputs"]) == 12
    assert result.report.evidence == "observed"


def test_the_same_text_from_another_table_is_another_bug(tmp_path):
    result = shrink_case("two_tables", tmp_path)
    assert (result.kept("batch"), result.kept("length")) == ([50], [7])
    assert [failure.module for failure in result.report.other_failures] == ["weekdays"]


def test_a_failure_on_one_run_in_many_is_too_flaky(tmp_path):
    result = shrink({"model": FailsOnce(tmp_path / "failed"), "inputs": torch.ones(4)}, tmp_path)
    assert (result.report.outcome, result.report.rate) == ("too_flaky", 0)
    assert not (result.out / "minimal.pt").exists()


def test_a_job_resumes_from_the_best_of_an_earlier_run(tmp_path):
    values = torch.zeros(500, dtype=torch.long).index_fill(0, torch.tensor([333]), 3)
    request, seen = request_for({"model": FailsThreeWays(), "inputs": values}, tmp_path), []
    with EngineProcess() as engine:
        first = engine.run(request, seen.append)
    with EngineProcess() as engine:
        second = engine.run(replace(request, resume=seen[-1].best))
    assert seen[-1].best == {"inputs:0": [(333, 334)]}
    assert (second.axes, second.trials) == (first.axes, 2)
    assert (first.history[0], first.history[-1]) == ((1, 500), (first.trials, 1))


THREADED = """
import torch

torch.set_num_threads(2)
WEIGHTS = torch.ones(1000, 1000).exp()

def build():
    return lambda ids: (WEIGHTS + 1).exp()[ids]
"""


def test_code_that_starts_threads_as_it_loads_does_not_hang_its_trials(tmp_path):
    (tmp_path / "threaded.py").write_text(THREADED)
    bundle = {"model": "threaded:build", "inputs": torch.tensor([3, 1000])}
    result = shrink(bundle, tmp_path, code=[tmp_path / "threaded.py"], budget=60)
    assert result.report.cause == "inputs[1] is 1000; index takes -1000 to 999"
