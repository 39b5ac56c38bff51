"""Triton kernels run on a CPU, with each access checked against its tensor."""

import pytest
import torch
from torch import nn

from badbatch.bundle.load import assemble
from badbatch.contract.errors import BadInput
from badbatch.guards.select import rules_for
from badbatch.hooks.redirect import Redirect
from badbatch.replay.requests import Trial
from badbatch.replay.trial import LoadedStep
from inprocess import reduced
from jobs import shrink

fused_kernels = pytest.importorskip("fused_kernels", reason="needs Triton")


def test_an_autotuned_kernel_leads_back_to_each_bad_id(tmp_path):
    ids = torch.arange(48).view(6, 8)
    ids[2, 5], ids[4, 1] = 50, 900
    result = shrink({"model": fused_kernels.Lookup(), "inputs": ids}, tmp_path)
    report = result.report
    assert report.cause == (
        "inputs[2, 5] is 50, and the offset at which gather_rows reads `table` "
        "(fused_kernels.py:22) is 200; that tensor has 200 elements"
    )
    assert (report.failure.kind, report.evidence) == ("access_out_of_bounds", "predicted")
    assert report.offenders.rows == [2, 4] and result.minimal["inputs"].tolist() == [[50]]


def test_an_atomic_in_the_backward_of_a_custom_function():
    result = reduced(fused_kernels.Counter(), torch.tensor([3, 4, -2, 5]), backward=True)
    assert result.cause.startswith("inputs[2] is -2, and the offset at which count_ids updates")
    assert result.inputs.tolist() == [-2]


def test_a_missing_mask_blames_no_value():
    result = reduced(fused_kernels.copy, torch.rand(20))
    assert result.cause.endswith("is 20; that tensor has 20 elements") and not result.offenders
    assert "`mask`" in result.likely_fix and result.inputs.numel() == 1


def test_what_the_interpreter_lacks_is_not_taken_for_the_bug():
    with pytest.raises(BadInput, match="Triton's interpreter cannot run uses_assembly"):
        reduced(fused_kernels.assembly, torch.rand(3))


def liger_cases():
    from liger_kernel import transformers as liger

    labels = torch.tensor([3, -100, 36, 0, 7])
    rms, norm = liger.LigerRMSNorm(37), liger.LigerLayerNorm(37)
    yield rms, nn.RMSNorm(37, 1e-6)
    yield norm, nn.LayerNorm(37, 1e-6)
    yield liger.LigerSoftmax(), nn.Softmax(-1)
    yield (
        lambda x: liger.functional.liger_swiglu(x * 1, x + 1),
        lambda x: nn.functional.silu(x) * (x + 1),
    )
    yield (
        lambda x: liger.functional.liger_geglu(x * 1, x + 1),
        lambda x: nn.functional.gelu(x, approximate="tanh") * (x + 1),
    )
    yield (
        lambda x: liger.LigerCrossEntropyLoss()(x * 1, labels),
        lambda x: nn.functional.cross_entropy(x, labels),
    )


@pytest.mark.skipif(bool(fused_kernels.TIMING), reason="Liger needs a GPU to load on this Triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ligers_healthy_kernels_raise_no_alarm_and_give_the_right_numbers(dtype):
    values = torch.randn(5, 37, generator=torch.Generator().manual_seed(0))
    for fused, plain in liger_cases():
        results = []

        def model(x, fused=fused, results=results):
            results.append(fused(x))
            return results[0]

        batch = values.to(dtype).clone().requires_grad_()
        step = assemble({"model": model, "inputs": batch, "backward": True})
        outcome = LoadedStep(step, Redirect("cpu"), rules_for(None, None)).run(Trial())
        assert outcome.finished and outcome.launched_triton and not outcome.failures, (
            outcome.failures
        )
        torch.testing.assert_close(results[0].float(), plain(values), atol=0.05, rtol=0.05)
