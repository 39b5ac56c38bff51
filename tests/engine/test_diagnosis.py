"""The same bug, its cause and its likely fix."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from inprocess import reduced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_counts_the_offenders_of_the_whole_batch_and_gives_the_control():
    ids = torch.randint(0, 50, (12, 9))
    ids[3, 4] = ids[3, 8] = ids[10, 0] = 50
    result = reduced(nn.Sequential(nn.Embedding(50, 2)), ids)
    assert result.cause == "inputs[3, 4] is 50; layer 0 (Embedding) takes 0 to 49"
    assert (result.offenders.count, result.offenders.rows) == (3, [3, 10])
    assert result.control == "inputs[3, 4] and 2 more fail as 50, and pass as 49"
    assert (result.fix_kind, result.fix_tested) == ("larger_table", True)


def test_a_sequence_past_the_position_table():
    table = nn.Embedding(64, 3)
    result = reduced(lambda x: x + table(torch.arange(x.shape[1])), torch.randn(5, 100, 3))
    assert result.control == "along length, 65 fails, 64 passes"
    assert result.likely_fix == "Truncate the batch to 64 positions."
    assert result.fix_tested
    assert not result.redacted["inputs"].any()


def test_a_computed_index_names_the_value_that_does_it():
    table, starts = nn.Embedding(30, 2), torch.randint(0, 10, (8, 5))
    ends = starts + 3
    ends[6, 1] = 90
    result = reduced(lambda starts, ends: table(ends - starts), {"starts": starts, "ends": ends})
    assert result.cause.startswith("inputs['ends'][6, 1] is 90, which leads to the index 89;")


def test_nan_in_the_batch_is_named_where_it_stands():
    x = torch.randn(30, 4)
    x[17, 2] = torch.nan
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    result = reduced(model, x, targets=torch.ones(30, 1), loss_fn=F.binary_cross_entropy)
    assert result.cause.startswith("inputs[17, 2] is NaN")
    assert result.redacted["inputs"].nan_to_num(1).tolist() == [[0, 0, 1, 0]]


def test_a_nan_that_a_cut_makes_is_not_the_bug():
    def model(x):
        return (x.log() / x.std(1, keepdim=True)).sigmoid()  # the spread of one value is NaN

    x = torch.rand(6, 20) + 1
    x[4, 11] = -1
    result = reduced(model, x, targets=torch.ones(6, 20), loss_fn=F.binary_cross_entropy)
    assert -1 in result.inputs
    assert "log" in result.cause


def test_a_padding_mask_cut_to_its_padding_is_not_the_bug():
    def model(scores, real):
        return scores.masked_fill(~real, -torch.inf).softmax(1).sum(1).sigmoid()

    real = torch.arange(12) >= torch.randint(1, 8, (10, 1))  # padded on the left
    real[6] = False
    result = reduced(
        model, (torch.randn(10, 12), real), targets=torch.ones(10), loss_fn=F.binary_cross_entropy
    )
    assert result.axes[0].kept == [(6, 7)]
    assert result.cause.startswith("inputs[1][6, :] is all False")
    assert result.fix_kind == "unmask"


def test_a_nan_behind_the_users_own_check():
    def model(x):
        if x.sqrt().isnan().any():
            raise ValueError("the loss is nan")

    assert "sqrt" in reduced(model, torch.tensor([1.0, 4.0, -1.0, 9.0])).cause


def test_a_nan_buffer_clears_the_batch():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Sigmoid()).eval()
    model[0].running_var[1] = torch.nan
    result = reduced(
        model, torch.randn(9, 3), targets=torch.ones(9, 3), loss_fn=F.binary_cross_entropy
    )
    assert result.cause.startswith("the running_var of layer 0 (BatchNorm1d) holds NaN")


def test_a_cut_that_changes_the_draws_gets_a_seed_of_its_own():
    table = nn.Embedding(1, 2)

    def model(x):
        return table((torch.rand(len(x)) > 0.98).long())

    result = reduced(model, torch.zeros(400))
    assert len(result.inputs) == 1
    assert any("random numbers" in note for note in result.notes)


def test_a_failure_that_no_seed_controls_has_a_rate():
    table, ids = nn.Embedding(10, 2), torch.randint(0, 10, (16, 8))
    ids[9, 3] = 10
    fails = itertools.cycle([False, True])  # state that no snapshot reaches
    result = reduced(lambda x: table(x if next(fails) else x % 10), ids)
    assert result.inputs.tolist() == [[10]]
    assert result.rate == pytest.approx(0.5, abs=0.2)


def test_redaction_keeps_only_the_values_that_matter():
    ids = torch.randint(1, 50, (6, 9))
    ids[2, 5] = 77
    table, window = nn.Embedding(50, 2), nn.Conv1d(2, 2, 3)
    result = reduced(lambda x, y: window(table(x).mT) * y[:, None, None], (ids, torch.rand(6) + 1))
    assert sorted(result.redacted["inputs"][0].flatten().tolist()) == [0, 0, 77]
    assert result.redacted["inputs"][1].tolist() == [0]
    assert result.values_that_matter == ["inputs[0]"]


def test_a_value_is_followed_through_the_copies_of_inference_mode():
    table, ids = nn.Embedding(10, 2), torch.randint(0, 10, (6, 9), dtype=torch.int32)
    ids[4, 7] = 12
    model = torch.inference_mode()(lambda x: table(x.t().reshape(-1).long()))
    assert reduced(model, ids).cause.startswith("inputs[4, 7] is 12")


def test_a_loss_is_checked_in_inference_mode():
    labels, keys = torch.tensor([0, 1, 7]), {"loss_fn": nn.CrossEntropyLoss()}
    result = reduced(
        nn.Linear(2, 3), torch.ones(3, 2), targets=labels, grad_mode="inference_mode", **keys
    )
    assert result.cause == "targets[2] is 7; nll_loss takes 0 to 2"
