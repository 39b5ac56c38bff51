"""Each rule on values, on both sides of its boundary, against the operator on a CPU."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import ones, tensor, zeros
from torch.nn import functional as F

import badbatch
from badbatch.guards.select import rules_for
from badbatch.guards.watch import Watch

aten = torch.ops.aten
NAN, INF = math.nan, math.inf
FIVE, WRAPPED, UNIT = ([0, 4], [-1, 5]), ([-5, 4], [-6, 5]), ([0.0, 1.0], [-0.01, 1.01, NAN])
LABELS = ([0, 4, -100], [-1, 5])
WEIGHTS = ([0.0, 3e38], [-0.1, NAN, INF])


def ctc(targets, lengths):
    scores = zeros(6, len(lengths), 5).log_softmax(-1)
    return F.ctc_loss(scores, tensor(targets), [6] * len(lengths), lengths)


def bag(ids, offsets, **options):
    return F.embedding_bag(tensor(ids), ones(5, 2), tensor(offsets), mode="sum", **options)


def assign(value):
    zeros(2, 5)[:, tensor([value])] = 1


def nll_backward(value):
    one = tensor(1.0)
    return aten.nll_loss_backward(one, ones(1, 5), tensor([value]), None, 1, -100, one)


# A name, a call, then the values that pass and those that do not.
CHECKED_ON_CPU = {
    "embedding": (lambda v: F.embedding(tensor([[1, v]]), ones(5, 2), padding_idx=0), *FIVE),
    "renorm": (lambda v: torch.embedding_renorm_(ones(5, 2), tensor([v]), 1, 2), *WRAPPED),
    "bag": (lambda v: bag([1, v], [0]), *FIVE),
    "bag_end": (lambda v: bag([1, 2], [0, v]), [0, 2], [3]),
    "index_select": (lambda v: ones(2, 5).index_select(-1, tensor([v]).int()), *FIVE),
    "index": (lambda v: ones(2, 5)[:, tensor([v])], *WRAPPED),
    "index_after_mask": (lambda v: ones(2, 3, 5)[ones(2, 3).bool(), tensor([v])], *WRAPPED),
    "assign": (assign, *WRAPPED),
    "accumulate": (lambda v: ones(5).index_put((tensor([v]),), ones(1), True), *WRAPPED),
    "gather": (lambda v: ones(2, 5).gather(1, tensor([[v]]).expand(2, 3)), *FIVE),
    "gather_out": (lambda v: torch.gather(ones(5), 0, tensor([v]), out=ones(1)), *FIVE),
    "gather_scalar": (lambda v: tensor(1.0).gather(0, tensor(v)), [0], [-1, 1]),
    "scatter": (lambda v: ones(5).scatter(0, tensor([v]), ones(1)), *FIVE),
    "scatter_value": (lambda v: ones(5).scatter_(0, tensor([v]), 2), *FIVE),
    "scatter_add": (lambda v: ones(5).scatter_add_(0, tensor([v]), ones(1)), *FIVE),
    "scatter_reduce": (lambda v: ones(5).scatter_reduce(0, tensor([v]), ones(1), "amax"), *FIVE),
    "index_add": (lambda v: ones(5).index_add(0, tensor([v]), ones(1)), *FIVE),
    "index_reduce": (lambda v: ones(5).index_reduce(0, tensor([v]), ones(1), "prod"), *FIVE),
    "index_copy": (lambda v: ones(5).index_copy_(0, tensor([v]), ones(1)), *FIVE),
    "index_fill": (lambda v: ones(5).index_fill(0, tensor([v]), 2), *WRAPPED),
    "take": (lambda v: ones(1, 5).take(tensor([v])), *WRAPPED),
    "put": (lambda v: ones(5, 1).put_(tensor([v]), ones(1)), *WRAPPED),
    "unpool2d": (lambda v: F.max_unpool1d(ones(1, 1, 1), tensor([[[v]]]), 5), *FIVE),
    "unpool3d": (
        lambda v: F.max_unpool3d(ones(1, 1, 1, 1), tensor([[[[v]]]]), 2),
        [0, 7],
        [-1, 8],
    ),
    "one_hot": (lambda v: F.one_hot(tensor([v]), 5), *FIVE),
    "one_hot_inferred": (lambda v: F.one_hot(tensor([1, v])), [0, 300], [-1]),
    "cross_entropy": (lambda v: F.cross_entropy(ones(2, 5), tensor([1, v])), *LABELS),
    "unbatched": (lambda v: F.nll_loss(ones(5), tensor(v), reduction="none"), *LABELS),
    "pixels": (lambda v: F.cross_entropy(ones(1, 5, 1, 2), tensor([[[1, v]]])), *LABELS),
    "void": (lambda v: F.nll_loss(ones(1, 5), tensor([v]), ignore_index=255), [255], [-100]),
    "bytes": (lambda v: F.nll_loss(ones(1, 5), tensor([v]).byte()), [4], [5, 156]),
    "nll_backward": (nll_backward, *LABELS),
    "bce_input": (lambda v: F.binary_cross_entropy(tensor([v]), ones(1)), *UNIT),
    "bce_target": (lambda v: F.binary_cross_entropy(ones(1) / 2, tensor([v])), *UNIT),
    "multi_margin": (lambda v: F.multi_margin_loss(ones(1, 5), tensor([v])), [0, 4], [-100, 5]),
    "multilabel": (lambda v: F.multilabel_margin_loss(ones(2), tensor([v, -1])), [-1, 1], [2]),
    "multinomial": (lambda v: torch.multinomial(tensor([1, v]), 1), *WEIGHTS),
    "replacement": (lambda v: torch.multinomial(tensor([1, v]), 2, True), *WEIGHTS),
    "blank_row": (lambda v: torch.multinomial(tensor([[1, 1], [0, v]]), 1), [1e-30], [0.0]),
    "bernoulli": (lambda v: torch.bernoulli(tensor([v])), *UNIT),
    "bernoulli_fill": (lambda v: tensor([7.0]).bernoulli_(tensor([v])), *UNIT),
    "poisson": (lambda v: torch.poisson(tensor([v])), [0.0, 9.0], [-0.1, NAN]),
    "normal": (lambda v: torch.normal(-ones(1), tensor([v])), [0.0, 9.0], [-0.1, NAN]),
    "masked": (lambda v: ones(2, 2).masked_scatter(tensor([True, False]), ones(v)), [2], [1, 0]),
    "repeats": (lambda v: ones(2).repeat_interleave(tensor([2, v])), [0, 3], [-1]),
    "total": (lambda v: torch.repeat_interleave(tensor([2, v]), output_size=5), [3], [2, 4]),
    "bincount": (lambda v: tensor([v]).bincount(), [0, 9], [-1]),
    "assert": (lambda v: torch._assert_async(tensor(v)), [True, -2], [False, 0.0]),
    "assert_message": (lambda v: torch._assert_async(tensor(v), "no"), [True], [False]),
}
# A CPU reads or writes out of bounds for these, so they must not run unguarded.
UNCHECKED_ON_CPU = {
    "bag_order": (lambda v: bag([1, 2, 3], [0, 2, v, 3]), [2, 3], [1, -1]),
    "ctc_padded": (lambda v: ctc([[1, v], [1, 99]], [2, 1]), [1, 4], [-1, 5]),
    "ctc_joined": (lambda v: ctc([1, 2, v], [2, 1]), [1, 4], [-1, 5]),
}
CALLS = CHECKED_ON_CPU | UNCHECKED_ON_CPU

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def repairing(call, *args):
    seen = []
    with Watch(rules_for(None, None), lambda v, *_: seen.append(v) or True).active():
        call(*args)
    return seen


def refuses(call, *args):
    try:
        call(*args)
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("name", CALLS)
def test_values_inside_the_boundary_pass(name):
    call, good, _ = CALLS[name]
    assert [repairing(call, value) for value in good] == [[]] * len(good)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_values_outside_raise(name, mode):
    call, _, bad = CALLS[name]
    for value in bad:
        with pytest.raises(badbatch.Violation) as caught, mode(), badbatch.guard():
            call(value)
        low, high = caught.value.valid
        assert not low <= caught.value.value <= high


@pytest.mark.parametrize("name", CHECKED_ON_CPU)
def test_the_operator_refuses_them_too(name):
    call, _, bad = CALLS[name]
    assert all(refuses(call, value) for value in bad)


@pytest.mark.parametrize("name", CALLS)
def test_one_repair_lets_the_operator_run(name):
    call, _, bad = CALLS[name]
    assert [len(repairing(call, value)) for value in bad] == [1] * len(bad)


LOOKALIKES = {
    "no indices": lambda: F.embedding(zeros(0, 3).long(), ones(5, 2)),
    "nothing picked": lambda: ones(2, 5)[zeros(0).long(), tensor([9])],
    "a mask of none": lambda: ones(2, 5)[zeros(2).bool(), tensor([9])],
    "a mask": lambda: ones(1)[tensor([True])],
    "self as a shape": lambda: (torch.bernoulli(ones(2) * 7, 0.5), (ones(2) * 7).bernoulli_(0.5)),
    "a negative mean": lambda: torch.normal(-ones(2), 1.0),
    "one count for all": lambda: ones(2).repeat_interleave(3, output_size=6),
    "soft labels": lambda: F.cross_entropy(ones(1, 2), tensor([[7.0, -1.0]])),
    "logits": lambda: F.binary_cross_entropy_with_logits(tensor([9.0]), tensor([2.0])),
    "all ignored": lambda: F.cross_entropy(ones(2, 3), tensor([-100, -100])),
    "empty bags": lambda: bag([1], [0, 0, 1, 1], include_last_offset=True),
    "unbatched ctc": lambda: F.ctc_loss(zeros(6, 5), tensor([1, 2]), tensor(6), tensor(2)),
    "a sparse table": lambda: ones(5, 2).to_sparse().index_select(0, tensor([-1])),
    "no values": lambda: F.embedding(tensor([9], device="meta"), ones(5, 2, device="meta")),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_valid_calls_that_look_wrong_pass(name):
    assert repairing(LOOKALIKES[name]) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: ones(5).gather(3, tensor([9])),
        lambda: F.embedding(tensor([9.0]), ones(5, 2)),
        lambda: ones(5)[tensor([0]), tensor([9])],
        lambda: ones(3).masked_scatter(ones(2).bool(), ones(0)),
        lambda: torch.multinomial(tensor([-1, 1]), 1),
    ],
)
def test_malformed_calls_get_the_operators_own_error(call):
    with pytest.raises((IndexError, RuntimeError)) as caught, badbatch.guard():
        call()
    assert not isinstance(caught.value, badbatch.Violation)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.integers(0, 2),
    st.lists(st.integers(-5, 5), max_size=4),
    st.sampled_from(["select", "fill", "index", "take"]),
)
def test_the_guard_objects_exactly_when_the_operator_does(shape, dim, values, name):
    x, dim, index = ones(shape), dim % len(shape), tensor(values).long()
    call = {
        "select": lambda: x.index_select(dim, index),
        "fill": lambda: x.index_fill(dim, index, 0),
        "index": lambda: x[(slice(None),) * dim + (index,)],
        "take": lambda: x.take(index),
    }[name]
    assert bool(repairing(call)) == refuses(call)


@given(st.lists(st.integers(-2, 6), max_size=5))
def test_any_offsets_are_repaired_at_once(offsets):
    offsets = [0, *offsets]
    valid = offsets == sorted(offsets) and offsets[-1] <= 4
    assert len(repairing(bag, [0, 1, 2, 3], offsets)) == (0 if valid else 1)
