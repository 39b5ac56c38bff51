"""The same promises on a real device. Run with `make test-gpu`."""

import pytest
import torch
import written_for_gpu
from torch import nn

from jobs import run_pytest, shrink, shrink_case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["position_table", "translation_vocab", "class_label"])
def test_a_failure_with_a_rule_never_costs_the_context(name, tmp_path):
    result = shrink_case(name, tmp_path, device="cuda")
    report = result.report
    assert (report.device, report.evidence, report.restarts) == ("cuda:0", "observed", 0)
    assert report.test_verified
    assert run_pytest(result.out).returncode == 0


def test_an_assert_with_no_rule_is_read_from_the_device(tmp_path):
    bundle = {"model": written_for_gpu.OwnKernel(), "inputs": torch.tensor([1.0, 2, 300, 4])}
    result = shrink(bundle, tmp_path, device="cuda")
    assert result.report.failure.kind == "device_assert"
    assert result.minimal["inputs"].tolist() == [300]
    assert result.report.restarts > 0


def test_code_for_another_gpu_runs_on_this_one(tmp_path):
    bundle = {"model": written_for_gpu.Tagger(), "inputs": torch.tensor([1, 9, 3])}
    report = shrink(bundle, tmp_path, device="cuda").report
    assert (report.failure.module, report.test_verified) == ("words", True)


def test_a_factory_may_start_cuda(tmp_path):
    bundle = {"model": "written_for_gpu:build", "inputs": torch.tensor([1, 12, 3])}
    result = shrink(bundle, tmp_path, code=[written_for_gpu.__file__], device="cuda")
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
    eighth = torch.cuda.get_device_properties(0).total_memory // 8
    model = nn.Upsample(size=eighth // 4 // 64)  # a row of 64 float channels takes an eighth
    result = shrink({"model": model, "inputs": torch.ones(9, 64, 1)}, tmp_path, device="cuda")
    assert (result.report.failure.kind, result.report.restarts) == ("out_of_memory", 0)
    assert result.report.elements.after <= 8 * 64 + 8


def test_the_bundles_cuda_generator_state_is_restored(tmp_path):
    torch.cuda.manual_seed(5)
    state, draw = torch.cuda.get_rng_state(), torch.rand((), device="cuda").item()
    model = written_for_gpu.FailsOnDraw(draw)
    bundle = {"model": model, "inputs": torch.ones(4), "cuda_rng_state": state}
    report = shrink(bundle, tmp_path, device="cuda").report
    assert (report.outcome, report.test_verified) == ("shrunk", True)
