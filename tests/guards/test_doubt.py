"""A rule that is in doubt warns, and only a certain failure on CUDA has to stop a run."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch import ones, tensor
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import badbatch
from badbatch.contract.failure import Kind
from badbatch.cuda.error_texts import ILLEGAL_ACCESS
from badbatch.guards.block import must_stop
from badbatch.guards.rules import attention
from badbatch.guards.select import rules_for
from badbatch.guards.table import BAD_LAUNCH, RULES
from badbatch.guards.watch import Watch
from badbatch.hooks.operators import Call


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def violation_of(call):
    with pytest.raises(badbatch.Violation) as caught, badbatch.guard(strict=True):
        call()
    return caught.value


def bag(offsets, include_last_offset):
    ids, options = tensor([0, 1, 2]), {"mode": "sum", "include_last_offset": include_last_offset}
    return F.embedding_bag(ids, ones(5, 2), tensor(offsets), **options)


@pytest.mark.parametrize(
    ("offsets", "include_last_offset", "doubtful"),
    [
        ([0, 2, 4], True, True),
        ([0, 2, 1], True, True),
        ([0, 4, 4], True, False),
        ([0, 2, 1, 3], True, False),
        ([0, 2, 4], False, False),
    ],
)
def test_only_an_offset_that_cuda_may_not_read_is_in_doubt(offsets, include_last_offset, doubtful):
    assert violation_of(lambda: bag(offsets, include_last_offset)).doubtful == doubtful


def test_a_doubtful_violation_warns_and_the_operator_decides():
    with (
        pytest.warns(badbatch.LimitWarning, match="in doubt"),
        pytest.raises(RuntimeError, match="can not be greater") as caught,
        badbatch.guard(),
    ):
        bag([0, 2, 4], include_last_offset=True)
    assert not isinstance(caught.value, badbatch.Violation)


def test_doubt_survives_pickling():
    assert pickle.loads(pickle.dumps(violation_of(lambda: bag([0, 4], True)))).doubtful


def test_a_rule_passes_its_doubt_to_the_violation():
    seen, rules = [], [replace(rule, doubtful=True) for rule in rules_for(None, None)]
    with Watch(rules, lambda violation, *_: seen.append(violation) or True).active():
        ones(5).take(tensor([5]))
    assert [violation.doubtful for violation in seen] == [True]


def test_the_overflow_in_flash_backward_is_in_doubt():
    doubted = {rule.check for rule in RULES if rule.doubtful}
    assert doubted >= {attention.flash_backward, attention.flash_backward_on_cpu}


@pytest.mark.usefixtures("deterministic")
def test_deterministic_index_add_counts_from_the_end():
    def add(value):
        return ones(5).index_add(0, tensor([value]), ones(1))

    assert [violation_of(lambda v=v: add(v)).valid for v in (-6, 5)] == [(-5, 4)] * 2
    with pytest.raises(IndexError) as caught, badbatch.guard(strict=True):
        add(-5)  # a CPU still refuses it, in its own words
    assert not isinstance(caught.value, badbatch.Violation)


@pytest.mark.parametrize("name", ["index_copy", "scatter", "scatter_add"])
def test_deterministic_mode_puts_negative_writes_in_doubt(name, request):
    def doubtful(*index):
        write = getattr(ones(5), name)
        return violation_of(lambda: write(0, tensor(index), ones(len(index)))).doubtful

    assert not doubtful(-1)
    request.getfixturevalue("deterministic")
    assert (doubtful(-1), doubtful(-5), doubtful(-6), doubtful(-1, 5)) == (True, True, False, False)


@pytest.mark.parametrize(
    ("device", "changes", "stops"),
    [
        ("cuda", {}, True),
        ("cpu", {}, False),
        ("cuda", {"doubtful": True}, False),
        ("cuda", {"cuda_text": ""}, False),
        ("cuda", {"kind": Kind.LAUNCH_LIMIT, "cuda_text": BAD_LAUNCH[0]}, False),
        ("cuda", {"kind": Kind.SIZE_LIMIT, "cuda_text": ILLEGAL_ACCESS}, True),
        ("cuda", {"kind": Kind.SIZE_LIMIT, "cuda_text": ILLEGAL_ACCESS, "doubtful": True}, False),
    ],
)
def test_only_a_certain_failure_on_cuda_must_stop(device, changes, stops):
    violation = replace(violation_of(lambda: ones(5).take(tensor([5]))), **changes)
    with FakeTensorMode():  # gives a tensor any device, on any machine
        call = Call(torch.ops.aten.take.default, (torch.empty(5, device=device),), {})
    assert must_stop(violation, call) == stops
