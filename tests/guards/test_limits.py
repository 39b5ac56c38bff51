"""Each limit on both sides of its threshold. A CPU has none, so the checks are called alone."""

import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from badbatch.cuda.log import read_log
from badbatch.guards.rules import (
    attention,
    empty,
    indexing,
    losses,
    matrices,
    normalisation,
    padding,
    pooling,
    recurrent,
    resampling,
)
from badbatch.guards.select import rules_for, shown_by
from badbatch.guards.table import RULES
from badbatch.guards.watch import Watch

SIDE, INT = 65535, 2**31 - 1
HALF = torch.float16


def shaped(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def last(rows, channels=2):
    """A channels-last tensor of two elements for each row and channel."""
    return shaped(rows, channels, 1, 2).contiguous(memory_format=torch.channels_last)


def qkv(rows, heads, dtype=torch.float32, dropout=0.0, mask=None):
    return *[torch.zeros(8, dtype=dtype).expand(rows, heads, 1, 8)] * 3, mask, dropout


# A check, its arguments for a size, and the largest size that passes.
LIMITS = [
    (padding.reflection_pad1d, lambda n: [shaped(n, 2, 3)], SIDE),
    (padding.reflection_pad1d, lambda n: [shaped(n, 3)], SIDE),
    (padding.reflection_pad1d_backward, lambda n: [shaped(2, n, 3)], SIDE),
    (padding.reflection_pad2d, lambda n: [shaped(n, 2, 3, 3)], SIDE),
    (padding.replication_pad, lambda n: [shaped(2, n, 3, 3), [1] * 4], SIDE),
    (padding.pad_size, lambda n: [shaped(1, n)], INT - 1),
    (padding.pad_size, lambda n: [shaped(2**32).as_strided((1, 2), (1, n))], INT - 1),
    (padding.replication_pad1d_size, lambda n: [shaped(1, n)], INT - 1),
    (padding.replication_pad3d_size, lambda n: [shaped(1, 1, 1, n)], INT - 1),
    (padding.replication_pad3d_backward, lambda n: [shaped(n), shaped(1)], INT - 1),
    (padding.replication_pad3d_backward, lambda n: [shaped(1), shaped(n)], INT - 1),
    (attention.attention_grid, lambda n: qkv(1, n), SIDE),
    (attention.attention_grid, lambda n: qkv(n, 1, HALF), SIDE),
    (attention.efficient_attention_rows, lambda n: qkv(n, 1), SIDE),
    (attention.efficient_attention_dropout, lambda n: qkv(n, 1, dropout=0.1), SIDE),
    (attention.flash_backward, lambda n: [shaped(n, 1, 1, 8)], 2**19),
    (attention.flash_backward_on_cpu, lambda n: [shaped(n, 2, 129, 64, dtype=HALF), None], 2**16),
    (pooling.max_pool2d, lambda n: [shaped(n, 2, 2), [2], [], [0], [1], False], INT),
    (pooling.avg_pool2d, lambda n: [shaped(n, 2, 2), [2], [], [0], False], INT),
    (pooling.adaptive_avg_pool2d, lambda n: [last(n)], INT // 4),
    (pooling.avg_pool3d, lambda n: [shaped(1, 1, n, 1), [1], [], [0], False], 524280),
    (pooling.max_pool3d, lambda n: [shaped(1, 2, 2 * n, 2), [2], [], [0], [1], False], 524280),
    (pooling.fractional_max_pool, lambda n: [shaped(n, 1, 3, 3), [1, 1]], SIDE),
    (resampling.nearest1d, lambda n: [shaped(1, 1, 1), [n]], INT),
    (resampling.nearest2d, lambda n: [shaped(1, 1, 1, 1), [n, 1]], SIDE * 512),
    (resampling.nearest2d, lambda n: [shaped(1, 1, 1, 1), [n, 511]], SIDE * 2),
    (resampling.nearest2d, lambda n: [shaped(1, 1, 1, 1), [n, 1024]], SIDE),
    (resampling.nearest2d, lambda n: [last(1, channels=3), [n, 1024]], SIDE),
    (resampling.nearest2d_backward, lambda n: [last(n, channels=4)], INT // 8),
    (resampling.nearest3d, lambda n: [shaped(1, 1, 1, 1, 1), [n, 1, 1]], INT),
    (resampling.bilinear2d, lambda n: [last(1), [n, 1]], INT // 2),
    (resampling.grid_sample, lambda n: [shaped(n, 1, 1, 1), 0, 0, True], SIDE),
    (normalisation.batch_norm_rows, lambda n: [shaped(n, 1), shaped(1), False, True], SIDE),
    (normalisation.batch_norm_size, lambda n: [shaped(1, 1, n), shaped(1), True], INT),
    (normalisation.layer_norm, lambda n: [shaped(n, 2), [2]], INT),
    (normalisation.softmax_inner, lambda n: [shaped(2, 2, n), 1], SIDE),
    (normalisation.softmax_rows, lambda n: [shaped(n, 2), -1], INT),
    (losses.nll_loss2d_size, lambda n: [shaped(1, 1, 1, n)], 2**31),
    (matrices.product, lambda n: [shaped(n, 1), shaped(1, 1)], INT),
    (matrices.linear, lambda n: [shaped(1, 1), shaped(1, n)], INT),
    (matrices.cdist, lambda n: [shaped(2, 1, n, 3), shaped(2, 1, 3)], INT // 4),
    (matrices.cdist_backward, lambda n: [shaped(n, 1)], 1048560),
    (matrices.pdist, lambda n: [shaped(n, 1)], 65536),
    (matrices.pdist_overflow, lambda n: [shaped(n, 1)], 46341),
    (matrices.pdist_backward_columns, lambda n: [shaped(2, n)], 33553920),
    (matrices.pdist_backward_distances, lambda n: [shaped(n * (n - 1) // 2)], 1448),
    (matrices.sort, lambda n: [shaped(2, n), -1], INT),
    (matrices.unique, lambda n: [shaped(n)], INT),
]
EMPTY = [empty.empty_launch, empty.empty_gradient, empty.empty_loss]


@pytest.mark.parametrize(("check", "arguments", "most"), LIMITS)
def test_a_limit_lies_at_its_threshold(check, arguments, most):
    assert check(*arguments(most)) is None
    assert check(*arguments(most + 1)).kind.endswith("_limit")


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        pytest.fail(f"a size rule has called {operator}")


def test_a_size_rule_calls_no_operator():
    others = [
        *((each, [shaped(0, 2)]) for each in EMPTY),
        (attention.efficient_attention_address, [*[torch.ones(1, 1, 1, 9)[..., 1:]] * 3, None, 0]),
        (recurrent.steps, [shaped(SIDE + 1, 1, 1), False]),
        (recurrent.packed_steps, [shaped(SIDE + 1)]),
    ]
    broken = [*((check, arguments(most + 1)) for check, arguments, most in LIMITS), *others]
    assert {check for check, _ in broken} == {x.check for x in RULES if not x.reads_values}
    with NoOperators():
        assert all(check(*arguments) for check, arguments in broken)


@pytest.mark.parametrize("check", EMPTY)
def test_an_old_launch_needs_one_element(check):
    assert check(shaped(1, 1)) is None
    assert check(shaped(0, 2)).kind == "launch_limit"


def test_a_limit_belongs_to_the_kernel_that_cuda_would_choose():
    over = SIDE + 1
    assert not attention.attention_grid(*qkv(over, 1))
    assert not attention.attention_grid(*qkv(over, 1, HALF, mask=torch.ones(1, 1).bool()))
    assert not attention.attention_grid(*qkv(1, over, torch.float64))
    with sdpa_kernel(SDPBackend.MATH):
        assert not attention.attention_grid(*qkv(over, over, HALF))
    with torch.autocast("cpu", HALF):
        assert attention.attention_grid(*qkv(over, 1))
    assert not resampling.nearest2d(last(1, channels=4), [over, 1024])
    assert not resampling.nearest2d_backward(last(INT, channels=3))
    assert not resampling.grid_sample(shaped(over, 1, 1, 1), 0, 0, False)
    assert not normalisation.batch_norm_rows(shaped(over, 1), shaped(1), True, True)


@given(st.integers(5, 12), st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.booleans())
def test_pooled_sizes_are_the_operators(size, kernel, stride, pad, ceil):
    x = torch.ones(1, size, size + 1)
    sides = pooling._pooled(x, 2, [kernel], [stride], [pad], [2], ceil)
    assert sides == [*F.max_pool2d(x, kernel, stride, pad, 2, ceil).shape[1:]]


def checks(log=None, saved=None):
    return {rule.check for rule in rules_for(log and read_log(io.BytesIO(log.encode())), saved)}


THC = "RuntimeError: cuda runtime error (9) : invalid configuration argument at aten/src/THC/A.cu:1"
ATEN = "RuntimeError: CUDA error: invalid configuration argument"
RECENT = "torch.AcceleratorError: CUDA error: invalid configuration argument"


@pytest.mark.parametrize(
    ("check", "log", "saved", "applies"),
    [
        (padding.reflection_pad1d, None, "2.9.1+cu128", True),
        (padding.reflection_pad1d, None, "2.10.0", False),
        (padding.reflection_pad1d, THC, "2.13.0", True),
        (padding.reflection_pad1d, RECENT, "2.13.0", True),
        (padding.reflection_pad1d, "PyTorch version: 2.11.0\n" + RECENT, "2.6.0", False),
        (padding.reflection_pad1d, "nothing of note", "2.13.0", False),
        (padding.reflection_pad2d, RECENT, "1.4.0", False),
        (padding.replication_pad3d_size, None, "2.6.0", True),
        (padding.replication_pad3d_size, None, "2.14.1", False),
        (pooling.adaptive_avg_pool2d, None, "2.14.1", True),
        (pooling.avg_pool2d, None, "2.14.1", True),
        (resampling.nearest1d, None, "2.14.1", True),
        (resampling.nearest3d, None, "2.6.0", True),
        (resampling.nearest3d, None, "2.14.1", False),
        (resampling.bilinear2d, None, "2.11.0", True),
        (resampling.bilinear2d, None, "2.14.1", False),
        (attention.efficient_attention_address, None, "2.11.0", True),
        (attention.efficient_attention_address, None, "2.14.1", False),
        (empty.empty_launch, THC, None, True),
        (empty.empty_launch, ATEN, None, False),
        (empty.empty_launch, None, "1.2.0", False),
        (normalisation.softmax_inner, THC, None, False),
        (matrices.linear, None, None, False),
        (
            matrices.linear,
            "RuntimeError: m must be non-negative and less than 2147483647",
            "",
            True,
        ),
    ],
)
def test_a_limit_applies_by_the_log_then_by_the_bundle(check, log, saved, applies):
    assert (check in checks(log, saved)) == applies


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("RuntimeError: num_inp 2147483648 is too big to for CUB", {matrices.unique}),
        (
            "A.cu:1: f: Assertion `indexValue >= 0 && indexValue < tensor.sizes[dim]` failed.",
            {indexing.scatter, indexing.scatter_value},
        ),
    ],
)
def test_a_text_in_a_log_leads_to_its_rules(line, expected):
    log = read_log(io.BytesIO(line.encode()))
    assert {rule.check for rule in RULES if shown_by(log, rule)} == expected


def test_without_evidence_the_installed_release_counts(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.0")
    assert padding.reflection_pad1d in checks(saved="unknown")
    monkeypatch.setattr(torch, "__version__", "2.14.1")
    assert padding.reflection_pad1d not in checks()


def test_rules_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(RULES)) == RULES


def test_a_cpu_runs_past_a_limit_in_forward_and_backward():
    seen, x = [], torch.ones(SIDE + 1, 1, 2, requires_grad=True)
    with Watch(rules_for(None, "2.9.0"), lambda v, *_: seen.append(v) or True).active():
        F.pad(x, (1, 1), mode="reflect").sum().backward()
    assert [v.op for v in seen] == ["aten.reflection_pad1d", "aten.reflection_pad1d_backward"]
    assert seen[0].line == seen[1].line
    assert x.grad is not None
