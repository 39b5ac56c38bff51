"""Rules that hold for only some of an operator's kernels, by type, layout or setting."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import ones, tensor
from torch.nn import functional as F

import badbatch
from badbatch.cuda.explaining.explanation import explain
from badbatch.cuda.log import read_log
from badbatch.engine.diagnosis.log_match import compare
from badbatch.guards.rules import groups
from badbatch.guards.select import rules_for
from badbatch.guards.watch import Watch
from inprocess import reduced

BF16 = torch.bfloat16
aten = torch.ops.aten
needs_grouped = pytest.mark.skipif(torch.__version__ < "2.10", reason="needs grouped products")


def violation_of(call, version=None):
    """Returns the first violation, before its operator runs, or None."""

    def stop(violation, *_):
        raise violation

    try:
        with Watch(rules_for(None, version), stop).active():
            call()
    except badbatch.Violation as violation:
        return violation
    return None


def log_of(text):
    return read_log(io.BytesIO(text.encode()))


def ends(*offsets):
    return tensor(offsets, dtype=torch.int32)


def by_columns(*shape, dtype=BF16):
    return torch.empty(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT


def by_rows(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("left", "right", "is_checked"),
    [
        (by_rows(8, 32), by_rows(32, 8), True),
        (by_columns(8, 32), by_columns(32, 8), True),
        (by_columns(8, 32), by_rows(32, 8), False),  # the gradient of the experts' weights
        (by_rows(32, 8), by_rows(2, 8, 8), False),  # their forward
        (by_columns(32, 8), by_rows(2, 8, 8), True),
        (by_rows(2, 8, 8), by_columns(8, 32), True),
        (by_rows(8, 32).float(), by_rows(32, 8).float(), False),
    ],
)
def test_groups_along_a_contiguous_dimension_take_16_bytes(left, right, is_checked):
    assert groups.group_sizes(left, right, ends(8, 29)) is None
    found = groups.group_sizes(left, right, ends(12, 32))
    assert bool(found) == is_checked
    if found:
        assert (found.multiple_of, found.repaired.tolist(), found.doubtful) == (8, [8, 32], True)


@needs_grouped
def test_offsets_that_the_host_would_slice_by_only_warn():
    with pytest.warns(badbatch.LimitWarning, match=r"offs\[1\] is 16"), badbatch.guard():
        assert torch._grouped_mm(ones(12, 8), ones(2, 8, 8), ends(4, 16)).shape == (12, 8)


@needs_grouped
@pytest.mark.parametrize(
    ("values", "scales", "good", "bad", "says"),
    [
        ("float8_e4m3fn", "float32", (16, 61), (8, 64), "is 8.* a multiple of 16"),
        ("float8_e4m3fn", "float32", (16, 64), (16, 80), "is 80.* 0 to 64"),
        ("float8_e4m3fn", "float8_e8m0fnu", (32, 64), (32, 48), "is 48.* a multiple of 32"),
        ("float4_e2m1fn_x2", "float8_e4m3fn", (16, 128), (8, 128), "is 8.* a multiple of 16"),
        ("float4_e2m1fn_x2", "float8_e8m0fnu", (32, 128), (32, 160), "is 160.* 0 to 128"),
    ],
)
def test_scaled_groups_hold_whole_blocks(values, scales, good, bad, says):
    values, scale = getattr(torch, values), [torch.empty(8, dtype=getattr(torch, scales))]
    left, right = by_rows(16, 64, dtype=values), by_columns(64, 16, dtype=values)
    for check in (groups.scaled_group_offsets, groups.scaled_group_sizes):
        assert check(left, right, scale, ends(*good)) is None
    with pytest.raises(badbatch.Violation, match=says), badbatch.guard():
        aten._scaled_grouped_mm_v2(left, right, scale, [0], [0], scale, [0], [0], ends(*bad))


@pytest.mark.parametrize(
    ("shape", "reduce", "how", "text", "doubtful"),
    [
        ((9, 2), "sum", {"offsets": [0, 5, 4]}, "lengths_data[lengths_idx] >= 0", False),
        ((9, 2), "max", {"lengths": [5, -1]}, "lengths_data[lengths_idx] >= 0", False),
        ((9,), "mean", {"offsets": [0, 5, 4]}, "lengths_data[index] >= 0", False),
        ((9,), "sum", {"offsets": [0, 5, 4]}, "lengths_data[index] >= 0", True),
        ((9, 2), "sum", {"offsets": [0, 5, 10]}, "", False),
    ],
)
def test_a_segment_of_negative_length_is_asserted_on(shape, reduce, how, text, doubtful):
    how = {name: tensor(values) for name, values in how.items()}
    found = violation_of(lambda: torch.segment_reduce(ones(shape), reduce, unsafe=True, **how))
    assert (found.cuda_text, found.doubtful) == (text, doubtful)


def refuses(call):
    try:
        call()
    except (IndexError, RuntimeError):
        return True
    return False


@given(st.integers(-2, 1), st.integers(-5, 4), st.integers(1, 2))
def test_a_sparse_selection_is_stopped_exactly_when_the_operator_refuses(dim, value, sparse_dims):
    def select():
        ones(3, 4).to_sparse(sparse_dims).index_select(dim, tensor([value]))

    assert bool(violation_of(select)) == refuses(select)


@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=3), st.booleans())
def test_unsorted_columns_are_stopped_exactly_when_the_invariants_refuse(rows, check):
    starts = tensor([0, *map(len, rows)]).cumsum(0)
    columns = tensor([each for row in rows for each in row], dtype=torch.long)

    def build():
        shape, values = (len(rows), 4), ones(len(columns))
        torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=check)

    assert bool(violation_of(build)) == refuses(build)


@pytest.mark.parametrize(("dims", "last_text"), [(2, "inputH"), (3, "inputT")])
def test_the_backward_of_fractional_pooling_reads_its_indices(dims, last_text):
    def backward(index):
        operator, one = getattr(aten, f"fractional_max_pool{dims}d_backward"), (1,) * (dims + 2)
        whole, indices = ones(1, 1, *[3] * dims), torch.full(one, index)
        return violation_of(lambda: operator(ones(one), whole, [2] * dims, [1] * dims, indices))

    assert backward(0) is backward(3**dims - 1) is None
    assert backward(-1).cuda_text == "index >= 0"
    assert backward(3**dims).cuda_text.startswith(last_text)


def attend(message, header):
    query = message[header : header + 32].view(1, 1, 4, 8)
    return F.scaled_dot_product_attention(query, query, query)


def test_efficient_attention_needs_an_aligned_view():
    def found(header, dtype=torch.float32):
        return violation_of(lambda: attend(ones(64, dtype=dtype), header), "2.11.0")

    assert found(5).summary == (
        "the byte offset of query in its storage is 20; "
        "aten.scaled_dot_product_attention takes a multiple of 16"
    )
    assert found(4) is found(5, torch.float64) is None
    with torch.autocast("cpu", BF16):
        assert found(5) is None


def test_a_misaligned_view_is_predicted_with_its_fix(monkeypatch):
    monkeypatch.setattr("badbatch.engine.runners.rules_for", lambda *_: rules_for(None, "2.11.0"))
    result = reduced(attend, (ones(64), 5))
    assert "byte offset of query" in result.cause and "`.clone()`" in result.likely_fix
    assert (result.failure.kind, result.evidence) == ("alignment_limit", "predicted")


def test_a_misaligned_address_is_not_explained_as_an_overrun():
    frame = 'File "a.py", line 2, in f\n    return F.scaled_dot_product_attention(q, k, v)\n'
    said = str(explain(log_of(f"{frame}RuntimeError: CUDA error: misaligned address")).rows())
    assert "outside its tensors" not in said and "multiple of 16 bytes" in said


@pytest.mark.parametrize(
    ("call", "condition"),
    [
        (lambda: F.embedding(tensor([5]), ones(5, 2), max_norm=1), "srcIndex < srcSelectDimSize"),
        (lambda: torch.repeat_interleave(tensor([-1, 3]), output_size=2), "repeat >= 0"),
    ],
)
def test_a_log_of_torch_2_11_matches(call, condition):
    found = violation_of(call)
    assert compare(log_of(f"A.cu:1: f: Assertion `{condition}` failed."), found.failure, found)[0]
