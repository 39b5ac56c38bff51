"""Each kind of fix is read from the offending values, and has cured the batch as given."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from badbatch.output import summary
from inprocess import reduced


def classified(labels, classes=10, loss=F.cross_entropy):
    model = nn.Linear(4, classes)
    return reduced(model, torch.randn(len(labels), 4), targets=labels, loss_fn=loss)


def labels_with(*bad):
    labels = torch.arange(40) % 10
    labels[7 : 7 + len(bad)] = torch.tensor(bad)
    return labels


def looked_up(bad, rows=300, name="input_ids", dtype=torch.int64):
    ids, table = torch.randint(0, min(rows, 100), (8, 12)).to(dtype), nn.Embedding(rows, 2)
    ids[2, 3 : 3 + len(bad)] = torch.tensor(bad).to(dtype)
    model = nn.Sequential(table)
    return reduced(model, {name: ids}, step=lambda model, batch: model(batch[name].long()))


def with_bce(targets, last=nn.Sigmoid):
    model = nn.Sequential(nn.Linear(4, 1), last(), nn.Flatten(0))
    return reduced(model, torch.randn(20, 4), targets=targets, loss_fn=F.binary_cross_entropy)


def in_a_column():
    marks, table = torch.randint(0, 60, (20, 30, 3)), nn.Sequential(nn.Embedding(12, 2))
    marks[..., 1] = marks[..., 1] % 12 + 1
    return reduced(table, marks, step=lambda model, marks: model(marks[..., 1]))


def gathered():
    labels = torch.tensor([[1, 2, -100, 0]])
    return reduced(lambda x, at: x.gather(2, at[..., None]), (torch.randn(1, 4, 5), labels))


def at_the_edge():
    table, places = nn.Embedding(10, 2), torch.rand(30, 4) * 0.9
    places[23, 2] = 1.0
    return reduced(lambda places: table((places * 10).long()), places)


def also_in_labels():
    ids, model = torch.randint(9, (8, 12)), nn.Embedding(9, 9)
    ids[2, 3] = -1
    return reduced(model, ids, targets=ids.clone(), loss_fn=lambda x, y: F.cross_entropy(x.mT, y))


FAULTS = {
    "from one": (lambda: classified(torch.arange(40) % 10 + 1), "shift_range", "subtract 1"),
    "years": (lambda: classified(torch.arange(40) % 7 + 2015), "shift_range", "subtract 2015"),
    "from minus one": (lambda: classified(torch.arange(40) % 3 - 1, 3), "shift_range", "add 1"),
    "one column": (in_a_column, "shift_range", "from 1 to 12"),
    "void": (lambda: classified(labels_with(255)), "ignore_index", "ignore_index=255"),
    "two markers": (lambda: classified(labels_with(-1, -100)), "ignore_index", "to -100"),
    "new class": (lambda: classified(labels_with(10)), "more_classes", "11 classes"),
    "stray label": (lambda: classified(labels_with(31)), "leave_out", "corrupt"),
    "ignored label": (gathered, "replace_marker", "-100"),
    "copied marker": (also_in_labels, "replace_marker", "label is then -100"),
    "image": (lambda: looked_up([-200]), "replace_marker", "an image"),
    "added token": (lambda: looked_up([301]), "larger_table", "resize_token_embeddings"),
    "category": (lambda: looked_up([300], name="shop"), "larger_table", "never saw"),
    "int16": (lambda: looked_up([50256, 40000], 50257, dtype=torch.int16), "wider_type", "uint16"),
    "signs": (lambda: with_bce(torch.arange(20.0) % 2 * 2 - 1), "zero_and_one", "Map -1"),
    "pixels": (lambda: with_bce(torch.arange(20.0) % 2 * 255), "zero_and_one", "by 255"),
    "logits": (lambda: with_bce(torch.ones(20), nn.Identity), "logits", "BCEWithLogitsLoss"),
    "edge": (at_the_edge, "clamp_index", "to 9"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fix_fits_the_fault_and_was_tried(name):
    torch.manual_seed(0)
    shrink, kind, says = FAULTS[name]
    result = shrink()
    assert (result.fix_kind, result.fix_tested) == (kind, True), result.likely_fix
    assert says in result.likely_fix


def test_among_few_labels_both_readings_of_one_too_many_are_offered():
    result = classified(torch.tensor([3, 10, 5]))
    assert result.fix_kind == "shift_range or more_classes"
    assert summary.likely_fix(result).endswith("Tried each: the step then passes.")


def test_sequences_of_ids_that_lack_a_0_are_not_said_to_be_counted_from_1():
    assert reduced(nn.Embedding(9, 2), torch.tensor([[3, 9], [5, 1]])).fix_kind == "larger_table"


def test_no_fix_is_offered_where_nothing_sets_the_values_apart():
    assert classified(torch.arange(40) * 37).likely_fix is None


def test_a_batch_whose_labels_are_all_ignored_is_named():
    labels = torch.full((1, 9), -100)
    keys = {
        "loss_fn": lambda x, y: F.cross_entropy(x.mT, y),
        "backward": True,
        "check_finite": True,
    }
    result = reduced(nn.Embedding(9, 5), torch.randint(9, (1, 9)), targets=labels, **keys)
    assert result.cause.startswith("targets[0, :] is all -100")
    assert (result.fix_kind, result.fix_tested) == ("empty_row", True)


def test_a_row_of_nan_that_zeros_do_not_cure_is_not_called_empty():
    rows = torch.rand(16, 4)
    rows[5] = torch.nan
    result = reduced(lambda x: F.binary_cross_entropy(x / x.sum(1, True), x * 0), rows)
    assert result.fix_kind == "leave_out"


def test_many_rows_are_not_called_corrupt():
    result = classified(torch.arange(40) % 5, 5, lambda x, y: F.cross_entropy(x, y + 1))
    assert (result.fix_kind, result.fix_tested) == ("more_classes", True)
