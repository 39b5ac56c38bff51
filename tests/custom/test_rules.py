"""Rules for packed and sparse data, and the rules that a user registers."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from badbatch import BadInput, Violation, guard, register_rule
from badbatch.engine.sanitizer import first_access
from badbatch.guards.rules import segments as packed
from inprocess import reduced
from jobs import badbatch

with contextlib.suppress(ImportError):  # its operator must exist before a guard starts
    import torch.nn.attention.varlen

TOKENS, EXPERTS = torch.ones(12, 2, 8), torch.ones(2, 8, 8)


def varlen_attn(*arguments):
    return pytest.importorskip("torch.nn.attention.varlen").varlen_attn(*arguments)


def attend(ends, longest):
    ends = torch.tensor(ends, dtype=torch.int32)
    return varlen_attn(TOKENS, TOKENS, TOKENS, ends, ends, longest, longest)


def experts(ends):
    if torch.__version__ < "2.10":
        pytest.skip("needs grouped products")
    return torch._grouped_mm(TOKENS[:, 0], EXPERTS, torch.tensor(ends, dtype=torch.int32))


def segments(**how):
    tensors = {name: torch.tensor(x) if type(x) is list else x for name, x in how.items()}
    return torch.segment_reduce(torch.ones(12), "sum", **tensors)


def csr(starts, columns):
    return torch.sparse_csr_tensor(torch.tensor(starts), torch.tensor(columns), [1, 1], (2, 5))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: attend([0, 5, 13], 8), r"cu_seq_q\[2\] is 13.* 0 to 12"),
        (lambda: attend([0, 9, 5, 12], 9), r"cu_seq_q\[2\] is 5.* 9 to 12"),
        (lambda: attend([0, 3, 12], 8), "the longest query.* is 9.* 0 to 8"),
        (lambda: attend([0, 3, 10], 8), "the last query offset is 10.* only 12"),
        (lambda: experts([4, 16]), r"offs\[1\] is 16.* 0 to 12"),
        (lambda: experts([8, 4]), r"offs\[1\] is 4.* 8 to 12"),
        (lambda: segments(offsets=[0, 4, 13]), r"offsets\[2\] is 13"),
        (lambda: segments(lengths=[4, 9], unsafe=True), "the sum of lengths is 13"),
        (lambda: torch.sparse_coo_tensor([[0, 1], [2, 5]], [1, 1], (9, 5)), r"\[1, 1\] is 5"),
        (lambda: csr([0, 1, 2], [4, 5]), r"plain_indices\[1\] is 5"),
        (lambda: csr([0, 3, 2], [4, 4]), r"compressed_indices\[1\] is 3"),
        (lambda: nn.GRU(1, 1, batch_first=True)(torch.ones(1, 65536, 1)), "steps is 65536"),
    ],
)
def test_a_bad_call_is_stopped(call, says):
    with pytest.raises(Violation, match=says), guard(strict=True):
        call()


def test_the_calls_beside_those_pass():
    with guard(strict=True):
        assert experts([4, 12]).shape == (12, 8) and csr([0, 1, 2], [4, 4]).shape == (2, 5)
        assert (
            segments(offsets=[0, 4, 12]).tolist() == segments(lengths=[4, 8], unsafe=True).tolist()
        )
        nn.LSTM(1, 1)(torch.ones(1, 65536, 1))
        with pytest.raises(NotImplementedError, match="CPU"):
            attend([0, 4, 12], 8)


def test_an_operator_that_a_cpu_lacks_is_predicted_or_asks_for_a_gpu():
    pytest.importorskip("torch.nn.attention.varlen")

    def model(tokens, ends):
        return varlen_attn(tokens, tokens, tokens, ends, ends, 8, 8)

    result = reduced(model, (TOKENS, torch.tensor([0, 5, 40], dtype=torch.int32)))
    assert result.cause.startswith("inputs[1][2] is 40") and result.evidence == "predicted"
    with pytest.raises(BadInput, match="cannot run on a CPU"):
        reduced(model, (TOKENS, torch.tensor([0, 5, 12], dtype=torch.int32)))


LIBRARY = """\
import torch
import badbatch

@torch.library.custom_op("torchvision::roi_align", mutates_args=())
def roi_align(input: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
    return rois.clone()

@torch.library.custom_op("bins::count", mutates_args=())
def count(values: torch.Tensor, bins: int) -> torch.Tensor:
    return values.clone()

def window(values, width=3):
    return values

@badbatch.register_rule(count)
def values_fit(values, bins):
    yield "values", values, 0, bins - 1

def fits_window(values, width):
    yield "the length", len(values), 0, width

badbatch.register_rule(window, fits_window)

class Histogram(torch.nn.Module):
    def forward(self, values):
        return count(values, 10)
"""
USES = """\
import badbatch, torch
with badbatch.guard():
    import bins
    badbatch.save("../bundle.pt", bins.Histogram(), torch.tensor([1, 2, 10, 3]))
    boxes = torch.tensor([[1.0, 9, 9, 9, 9], [2, 0, 0, 1, 1]])
    for call in lambda: bins.window([0] * 4), lambda: bins.roi_align(torch.ones(2, 1), boxes):
        try:
            call()
        except badbatch.Violation as found:
            print(found.summary)
"""


def test_registered_rules_hold_at_once_and_travel_with_a_bundle(tmp_path):
    (project := tmp_path / ".project").mkdir()
    (project / "bins.py").write_text(LIBRARY)
    assert subprocess.check_output([sys.executable, "-Bc", USES], cwd=project, text=True) == (
        "the length is 4; window takes 0 to 3\n"
        "rois[1, 0] is 2; torchvision.roi_align takes 0 to 1\n"
    )
    report = json.loads(badbatch("shrink", "bundle.pt", "--json", cwd=tmp_path).stdout)
    assert report["cause"] == "inputs[2] is 10; bins.count takes 0 to 9"


def test_a_rule_that_fits_nothing_is_refused():
    with pytest.raises(BadInput, match="no operator or function mylib::missing"):
        register_rule("mylib::missing", lambda values: ())
    with pytest.raises(BadInput, match="asks for `ids`"):
        register_rule(torch.ops.aten.embedding, lambda ids: ())


def test_a_call_that_no_rule_covers_is_named_with_its_arguments():
    def extension(slots, scale):
        if slots.max() > 50:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")

    result = reduced(lambda x: extension(x * 2, 3), torch.tensor([1, 2, 40, 3, 4]))
    assert result.call == "extension(slots: int64 [1] of 80, scale=3)"


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        (
            "at fill(float *)+0x70 in fill.cu:9|by thread (0,0,0) in block (1,0,0)|"
            "Access to 0x7f00a0 is out of bounds|"
            "and is 1 bytes after the nearest allocation at 0x7f0000 of size 160 bytes",
            "in fill(float *)+0x70 in fill.cu:9. Access to 0x7f00a0 is out of bounds and is 1",
        ),
        (
            "at 0x60 in fill.cu:9:fill()|by thread (0,0,0) in block (0,0,0)|"
            "Address 0x41 is misaligned",
            "in fill.cu:9:fill(). Address 0x41 is misaligned.",
        ),
    ],
)
def test_the_sanitizers_output_is_read(lines, says):
    head = "========= COMPUTE-SANITIZER\n========= Invalid __global__ write of size 4 bytes\n"
    output = head + "".join(f"=========     {line}\n" for line in lines.split("|"))
    assert first_access(output).startswith(f"Invalid __global__ write of size 4 bytes {says}")
    assert first_access("========= ERROR SUMMARY: 0 errors\n") is None


@pytest.mark.parametrize("rule", [packed.flash_attn_lengths, packed.native_lengths])
def test_the_packed_kernels_that_a_cpu_cannot_call_have_the_same_rule(rule):
    good, bad = torch.tensor([0, 4, 12]), torch.tensor([0, 4, 13])
    assert rule(TOKENS, TOKENS, good, good, 8, 8) is None
    assert rule(TOKENS, TOKENS, good, bad, 8, 8).tensor is bad
