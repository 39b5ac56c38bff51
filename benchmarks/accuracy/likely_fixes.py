"""The forms of a report's `likely_fix`. Each is applied to the whole batch and model, and run."""

import copy
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.accuracy import cuts, plain
from benchmarks.accuracy.faults import replaced, unmasked
from benchmarks.accuracy.statement import AXIS, Case, Form, axis_named, passes


def _resized(
    case: Case, table: str, cls: str | None, rows: str, head: str | None, call: str | None
) -> bool:
    model: Any = copy.deepcopy(case.draw.subject.model)
    if cls and cls != type(model.get_submodule(table)).__name__:
        return False
    if call or (head and hasattr(model, "resize_token_embeddings")):
        if not hasattr(model, "resize_token_embeddings"):
            return False
        model.resize_token_embeddings(int(rows), mean_resizing=False)
    else:
        layer = model.get_submodule(table)
        layer.weight = nn.Parameter(torch.randn(int(rows), layer.weight.shape[1]))
    if len(model.get_submodule(table).weight) != int(rows):
        return False
    return plain.run(replace(case.draw.subject, model=model), case.draw.fault.batch) is None


def _truncated(case: Case, length: str, axis: str) -> bool:
    if axis_named(case, axis) != "l":
        return False
    return passes(case, cuts.truncated(case.draw.subject, case.draw.fault.batch, int(length)))


def _blamed_tensor(case: Case) -> tuple[str, Tensor]:
    path = next(iter(case.draw.fault.planted))
    return path, case.draw.fault.batch[path]


def _run_from_one(case: Case, top: str) -> bool:
    values = _blamed_tensor(case)[1]
    values = values[values != -100]
    return (int(values.min()), int(values.max())) == (1, int(top))


def _less_one(case: Case) -> bool:
    path, values = _blamed_tensor(case)
    return passes(case, case.draw.fault.batch | {path: values - (values != -100).long()})


def _ignored(case: Case, marker: str) -> bool:
    original = F.cross_entropy

    # transformers builds its loss inside `forward`, so the argument is set where all calls meet.
    def ignoring(*args: Any, **kwargs: Any) -> Tensor:
        return original(*args, **kwargs | {"ignore_index": int(marker)})

    with mock.patch.object(F, "cross_entropy", ignoring):
        return passes(case, case.draw.fault.batch)


def _given_valid_index(case: Case, marker: str) -> bool:
    fault = case.draw.fault
    return passes(case, replaced(fault.batch, list(fault.planted), int(marker), 0))


def _makes_the_nan(case: Case, operator: str) -> bool:
    first = case.trace.first_nan
    return case.draw.kind == "masked row" and first is not None and operator in first.operator


def _unmasked(case: Case) -> bool:
    draw = case.draw
    return bool(draw.subject.mask) and passes(case, unmasked(draw.subject, draw.fault.batch))


def _without_the_row(case: Case) -> bool:
    subject, batch = case.draw.subject, case.draw.fault.batch
    rows = set(range(max(cuts.sizes(subject, batch, "b")))) - set(case.draw.rows)
    return not rows or passes(case, cuts.keep(subject, batch, "b", sorted(rows)))


_IF_MARKER = r"If (?P<marker>-?\d+) marks [^,]+, "

FORMS: tuple[Form, ...] = (
    (
        r"If ids were added without resizing "
        r"(?:layer )?(?P<table>[\w.]+)(?: \((?P<cls>\w+)\))?, "
        r"give it at least (?P<rows>\d+) rows(?P<head>, and the output layer too)?\."
        r"(?P<call> In transformers, call `model.resize_token_embeddings\(len\(tokenizer\)\)`)?",
        _resized,
    ),
    (rf"Truncate the batch to (?P<length>\d+) positions along {AXIS}", _truncated),
    (r"The values run from 1 to (?P<top>\d+), with no 0", _run_from_one),
    ("If they are counted from 1, subtract 1 from them", _less_one),
    (rf"{_IF_MARKER}pass `ignore_index=(?P=marker)` to the loss", _ignored),
    (
        rf"{_IF_MARKER}give those places a valid index first, and mask them out afterwards",
        _given_valid_index,
    ),
    (
        "That row is fully masked, and a softmax over nothing is NaN",
        lambda case: _makes_the_nan(case, "softmax"),
    ),
    ("That slice is empty, and is divided by", lambda case: _makes_the_nan(case, "div")),
    ("Unmask one position|Give it an entry", _unmasked),
    ("or leave its row out", _without_the_row),
    ("Go back to a checkpoint.*", lambda _: False),
)
