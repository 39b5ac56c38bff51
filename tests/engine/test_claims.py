"""A report says only what a run has shown."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from badbatch.contract.errors import BadInput
from badbatch.engine.deadline import Deadline
from inprocess import InProcessRunner, reduced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_cut_may_not_move_the_limit_under_a_healthy_index():
    table, at = torch.randn(40, 3), torch.randint(20, 40, (9,))
    at[5] = 100
    result = reduced(lambda table, at: table[at], (table, at))
    assert result.cause == "inputs[1][5] is 100; index takes -40 to 39"
    assert result.offenders.cells == [("inputs[1]", [5])]


def test_a_value_that_only_equals_the_bad_one_is_not_blamed():
    table, ids = nn.Embedding(8, 2), torch.full((4, 12), 8)
    result = reduced(lambda ids: table(torch.arange(ids.shape[1])) * ids[..., None], ids)
    assert (result.claim.source, result.claim.values) == ("length", [])
    assert result.offenders is None


def test_a_float_at_a_boundary_is_found_and_followed_to_the_operator():
    table, places = nn.Embedding(10, 2), torch.rand(30, 4) * 0.9
    places[23, 2] = 1.004
    result = reduced(lambda places: table((places * 10).floor().long()), places)
    assert result.cause.startswith("inputs[23, 2] is 1.004, which leads to the index 10;")
    assert result.offenders.rows == [23]
    assert "mul, floor, to" in result.chain[0]


def test_a_fix_that_does_not_help_is_not_offered():
    small, other = nn.Embedding(50, 2), torch.randn(50)
    ids = torch.randint(0, 50, (6, 9))
    ids[2, 3] = 50
    result = reduced(lambda ids: small(ids).sum(-1) + other[ids], ids)
    assert result.failure.op == "aten.embedding"
    assert (result.fix_kind, result.fix_tested) == ("leave_out", True)


def test_where_every_input_fails_no_value_is_blamed():
    result = reduced(nn.Linear(4, 2), torch.randn(12, 4, dtype=torch.float64))
    assert result.claim.source == "any_input"
    assert (result.offenders, result.control, result.values_that_matter) == (None, None, [])


def test_a_batch_that_is_too_small_is_not_cleared():
    table = nn.Embedding(1, 2)
    result = reduced(lambda x: table(torch.tensor(int(len(x) < 16))), torch.ones(12))
    assert result.claim.source != "any_input"


def test_truncation_says_so_where_the_positions_have_an_offset():
    table = nn.Embedding(256, 2)
    result = reduced(lambda x: table(200 + torch.arange(x.shape[1])), torch.ones(4, 96))
    assert result.likely_fix == (
        "The positions start at 200. If that is meant, truncate the batch to 56 positions."
    )


def test_an_overlong_row_is_named_and_kept_where_only_a_shape_is_refused():
    places, lengths = torch.randn(17), torch.tensor([5, 9, 24, 7, 3, 12, 8, 6])
    mask = torch.arange(24) < lengths[:, None]
    ids = torch.randint(1, 50, (8, 24)) * mask
    result = reduced(lambda ids, mask: (ids + places[: ids.shape[1]]) * mask, (ids, mask))
    assert result.cause.startswith("row 2 has 24 tokens, and the step passes up to")
    assert [axis.kept for axis in result.axes] == [[(2, 3)], [(0, 18)]]
    assert (result.offenders.rows, result.fix_tested) == ([2], True)


def test_a_length_that_must_be_even_is_not_called_too_long():
    result = reduced(lambda x: x.shape[1] > 4 and x.view(len(x), -1, 2), torch.ones(1, 31))
    assert result.claim.source != "length"
    assert result.likely_fix is None


def test_a_bad_weight_marks_no_row():
    model = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())
    model[0].weight.data[0, 1] = torch.nan
    keys = {"targets": torch.ones(9, 1), "loss_fn": F.binary_cross_entropy}
    result = reduced(model, torch.randn(9, 3), **keys)
    assert result.cause.startswith("the weight of layer 0 (Linear) holds NaN")
    assert result.offenders is None
    assert result.fix_tested


def test_a_random_draw_is_not_blamed_on_the_size_of_the_batch():
    table = nn.Embedding(1, 2)
    result = reduced(lambda x: table((torch.rand(len(x)) > 0.98).long()), torch.zeros(400))
    assert result.claim.source == "random_draw"
    assert (result.control, result.likely_fix, result.offenders) == (None, None, None)


def test_what_was_not_understood_is_not_called_minimal():
    table, ids = nn.Embedding(10, 2), torch.randint(0, 10, (50, 6))
    ids[31, 2] = 12
    result = reduced(lambda fetch: table(fetch()), (lambda: ids,))
    assert not result.minimal
    assert any("inputs[0]" in note and "register_adapter" in note for note in result.notes)


def test_a_file_that_the_model_cannot_open_is_a_setup_error(tmp_path):
    with pytest.raises(BadInput, match=r"cannot open.*vocab\.txt") as caught:
        reduced(lambda x: (tmp_path / "vocab.txt").read_text(), torch.ones(4))
    assert caught.value.code == "missing_resource"


def test_a_cancelled_job_claims_nothing_that_it_did_not_test():
    deadline = Deadline()

    class Cancelling(InProcessRunner):
        def run(self, trial, timeout, stopped):
            outcome = super().run(trial, timeout, stopped)
            deadline.stop(grace=0)
            return outcome

    def model(x, y):
        if (x * y).sum() > 0:
            raise ValueError("too large")

    inputs = torch.ones(8), torch.ones(8)
    result = reduced(model, inputs, runner=Cancelling, deadline=deadline)
    assert (result.evidence, result.minimal, result.values_that_matter) == (None, False, [])
    assert "inputs" not in result.cause
    assert any("was stopped" in note for note in result.notes)
    assert not any("budget" in note for note in result.notes)


def test_a_budget_may_end_while_a_flaky_failure_is_measured_along_a_stated_axis():
    deadline, calls = Deadline(), itertools.count()
    deadline.search_is_over = lambda: True

    def model(x):
        if next(calls):
            raise ValueError("from the second run on")

    result = reduced(model, torch.ones(8), axis=("batch=inputs:0",), deadline=deadline)
    assert (result.minimal, result.elements.after) == (False, 8)


def test_inputs_that_fit_no_call_of_the_model_are_no_failure_of_it():
    with pytest.raises(BadInput) as refused:
        reduced(nn.Linear(2, 2), {"pixels": torch.ones(3, 2)})
    assert refused.value.code == "signature_mismatch"


def test_each_nan_of_the_whole_batch_is_counted():
    x = torch.rand(12, 3)
    x[[2, 9], 1], head = torch.nan, nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())
    result = reduced(lambda x: F.binary_cross_entropy(head(x), torch.ones(len(x), 1)), x)
    assert (result.offenders.rows, result.offenders.complete) == ([2, 9], True)
