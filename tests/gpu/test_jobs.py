"""Whole jobs on a GPU, real or simulated."""

import re

import pytest
import torch
from torch import nn

import small_gpu
import written_for_gpu
from badbatch import BadInput
from badbatch.guards.rules.indexing import GATHER, SELECT
from jobs import shrink

pytestmark = pytest.mark.gpu

CODE = [written_for_gpu.__file__]


def test_the_pytest_file_takes_the_assert_as_any_release_words_it(tmp_path):
    bundle = {"model": nn.Embedding(10, 2), "inputs": torch.tensor([1, 12])}
    scope = {"__name__": "reproducer"}
    exec(shrink(bundle, tmp_path, device="cuda").test_file, scope)

    def accepts(condition):
        return re.search(scope["ERROR"], f"thread: [0,0,0] Assertion `{condition}` failed.")

    assert accepts(GATHER) and accepts(SELECT)
    assert not accepts("t >= 0 && t < n_classes")


def test_code_that_cannot_run_on_the_gpu_runs_on_the_cpu_and_says_so(tmp_path):
    bundle = {"model": written_for_gpu.NeedsTheHost(), "inputs": torch.tensor([1, 9, 3])}
    report = shrink(bundle, tmp_path).report
    assert (report.device, report.failure.module, report.test_verified) == ("cpu", "words", True)
    assert report.notes[0].startswith("The replay ran on the CPU. On cuda:0 the step mixes")


@pytest.mark.simulated
def test_a_gpu_with_an_old_driver_gives_way_to_the_cpu_unless_it_was_asked_for(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_FAKE_OLD_DRIVER", "1")
    bundle = {"model": "written_for_gpu:build", "inputs": torch.tensor([1, 12, 3])}
    report = shrink(bundle, tmp_path, code=CODE).report
    assert (report.device, report.test_verified) == ("cpu", True)
    assert "driver is too old" in report.notes[0]
    with pytest.raises(BadInput, match="driver is too old"):
        shrink(bundle, tmp_path, code=CODE, device="cuda")


@pytest.mark.simulated
def test_a_model_that_does_not_fit_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_FAKE_MB", "8")
    bundle = {"model": nn.Embedding(10, 1 << 19), "inputs": torch.tensor([1, 12])}
    report = shrink(bundle, tmp_path).report
    assert (report.device, report.failure.kind) == ("cpu", "index_out_of_range")
    assert "cannot be put on cuda:0" in report.notes[0] and "out of memory" in report.notes[0]


@pytest.mark.simulated
@pytest.mark.parametrize("given_as", ["factory", "module with a step"])
def test_a_model_may_take_80_percent_of_the_gpu(given_as, tmp_path, monkeypatch):
    bundle = {"model": "written_for_gpu:wide", "model_kwargs": {"megabytes": 160}}
    if given_as != "factory":
        bundle = {"model": written_for_gpu.wide(160), "step": written_for_gpu.evaluate}
    monkeypatch.setenv("CUDA_FAKE_MB", "200")
    monkeypatch.setenv("CUDA_FAKE_LOG", str(log := tmp_path / "cuda.log"))
    result = shrink({**bundle, "inputs": torch.tensor([1, 12])}, tmp_path, code=CODE, device="cuda")
    assert (result.report.evidence, result.report.test_verified) == ("observed", True)
    assert "MINIMAL" not in result.test_file  # so the trial with zeroed weights ran too
    events = [line.split() for line in log.read_text().splitlines()]
    assert "refused_MB" not in {event for _, event, _ in events}
    # The simulator counts memory for each process, so one that idles with weights would not show.
    assert str(result.engine_pid) not in {pid for pid, *_ in events}


@pytest.mark.simulated
def test_a_job_on_the_second_gpu_never_touches_the_first(tmp_path, contexts):
    bundle = {"model": written_for_gpu.Tagger(), "inputs": torch.tensor([1, 9, 3])}
    report = shrink(bundle, tmp_path, device="cuda:1").report
    assert (report.device, report.test_verified, contexts()) == ("cuda:1", True, {1})
    with pytest.raises(BadInput, match="sees 2 CUDA devices"):
        shrink(bundle, tmp_path, device="cuda:2")


def test_code_for_another_gpu_runs_on_this_one(tmp_path):
    bundle = {"model": written_for_gpu.Tagger(), "inputs": torch.tensor([1, 9, 3])}
    report = shrink(bundle, tmp_path, device="cuda").report
    assert (report.failure.module, report.test_verified) == ("words", True)


@pytest.mark.parametrize("factory", ["build", "starts_the_driver"])
def test_a_factory_may_start_cuda(factory, tmp_path):
    bundle = {"model": f"written_for_gpu:{factory}", "inputs": torch.tensor([1, 12, 3])}
    result = shrink(bundle, tmp_path, code=CODE, device="cuda")
    assert result.minimal["inputs"].tolist() == [12]
    assert result.report.evidence == "observed"


@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
def test_lengths_stay_on_the_host(saved_on, tmp_path):
    ids = torch.tensor([[1, 2, 3], [4, 12, 0]], device=saved_on)
    model = written_for_gpu.Packs().to(saved_on)
    bundle = {"model": model, "inputs": (ids, torch.tensor([3, 2]))}
    report = shrink(bundle, tmp_path, device="cuda").report
    assert (report.failure.module, report.test_verified) == ("words", True)


def test_out_of_memory_shrinks_without_a_restart(tmp_path):
    bundle = {"model": small_gpu.EighthPerRow(), "inputs": torch.ones(9, 64, 1)}
    result = shrink(bundle, tmp_path, device="cuda")
    assert (result.report.failure.kind, result.report.restarts) == ("out_of_memory", 0)
    assert result.report.elements.after <= 8 * 64 + 8


def test_a_packed_sequence_from_the_gpu_goes_back_to_it(tmp_path):
    rows = [torch.tensor(row, device="cuda") for row in ([1, 2, 3], [4, 12])]
    bundle = {"model": written_for_gpu.Unpacks().cuda(), "inputs": nn.utils.rnn.pack_sequence(rows)}
    report = shrink(bundle, tmp_path, device="cuda").report
    assert (report.device, report.elements.after, report.test_verified) == ("cuda:0", 1, True)


def test_the_bundles_cuda_generator_state_is_restored(tmp_path):
    torch.cuda.manual_seed(5)
    state, draw = torch.cuda.get_rng_state(), torch.rand((), device="cuda").item()
    model = written_for_gpu.FailsOnDraw(draw)
    bundle = {"model": model, "inputs": torch.ones(4), "cuda_rng_state": state}
    report = shrink(bundle, tmp_path, device="cuda").report
    assert (report.outcome, report.test_verified) == ("shrunk", True)
