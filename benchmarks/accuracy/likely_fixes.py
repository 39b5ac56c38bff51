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
from benchmarks.accuracy.statement import ALONG, Case, Form, axis_named, passes


def _resized(
    case: Case,
    table: str,
    cls: str | None,
    rows: str,
    head: str | None = None,
    call: str | None = None,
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


def _run_from(case: Case, low: str, top: str) -> bool:
    values = _blamed_tensor(case)[1]
    values = values[values != -100]
    return (int(values.min()), int(values.max())) == (int(low), int(top))


def _subtracted(case: Case, start: str) -> bool:
    path, values = _blamed_tensor(case)
    return passes(case, case.draw.fault.batch | {path: values - int(start) * (values != -100)})


def _has_no_zero(case: Case) -> bool:
    values = _blamed_tensor(case)[1]
    return not (values == 0).any() and int(values.max()) == case.draw.fault.valid[1] + 1


def _unwrapped(case: Case, bits: str, bad: str, good: str) -> bool:
    path, values = _blamed_tensor(case)
    is_right = int(bad) in values and int(good) - int(bad) == 2 ** int(bits)
    return is_right and passes(case, case.draw.fault.batch | {path: values % 2 ** int(bits)})


def _more_classes(case: Case, count: str) -> bool:
    original = F.cross_entropy

    def wider(scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        padding = (*(0, 0) * (scores.ndim - 2), 0, int(count) - scores.shape[1])
        return original(F.pad(scores, padding), *args, **kwargs)

    with mock.patch.object(F, "cross_entropy", wider):
        return passes(case, case.draw.fault.batch)


def _changed_to(case: Case, marker: str, ignored: str) -> bool:
    fault = case.draw.fault
    return passes(case, replaced(fault.batch, list(fault.planted), int(marker), int(ignored)))


def _filled_in(case: Case) -> bool:
    return passes(case, {path: x.nan_to_num() for path, x in case.draw.fault.batch.items()})


def _corrected(case: Case) -> bool:
    return passes(case, case.draw.fault.fix(case.draw.fault.batch))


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


def _without_the_rows(case: Case) -> bool:
    offenders, draw = case.result.report.offenders, case.draw
    return bool(
        offenders and passes(case, cuts.without(draw.subject, draw.fault.batch, offenders.rows))
    )


_IF_MARKER = r"If (?P<marker>-?\d+) marks [^,]+, (?:or [^,]+, )?"

FORMS: tuple[Form, ...] = (
    (
        r"If ids were added without resizing "
        r"(?:layer )?(?P<table>[\w.]+)(?: \((?P<cls>\w+)\))?, "
        r"give it at least (?P<rows>\d+) rows(?P<head>, and the output layer too)?\."
        r"(?P<call> In transformers, call `model.resize_token_embeddings\(len\(tokenizer\)\)`)?",
        _resized,
    ),
    (rf"Truncate the batch to (?P<length>\d+) {ALONG}", _truncated),
    (
        r"If \d+ is a category or a position that training never saw, "
        r"give (?:layer )?(?P<table>[\w.]+)(?: \((?P<cls>\w+)\))? at least (?P<rows>\d+) rows",
        _resized,
    ),
    (r"The values run from (?P<low>-?\d+) to (?P<top>\d+)", _run_from),
    ("The batch has no 0, and one value too many", _has_no_zero),
    (
        r"If the values are counted from (?P<start>-?\d+), (?:subtract|add) \d+ \w+ them",
        _subtracted,
    ),
    (r"If the data has (?P<count>\d+) classes, give the output layer that many", _more_classes),
    (
        r"These ids seem to have wrapped around in int(?P<bits>\d+): (?P<bad>-\d+) was "
        r"(?P<good>\d+)\. Store and read them as uint(?P=bits), or in a wider type",
        _unwrapped,
    ),
    (rf"{_IF_MARKER}change it to (?P<ignored>-?\d+), which the loss ignores", _changed_to),
    (r"If those are missing values, fill them in as .* is loaded, as by `nan_to_num`", _filled_in),
    ("If (?:that sample is|those samples are) corrupt, leave (?:it|them) out", _without_the_rows),
    ("If that is a mistake in the data, correct it there", _corrected),
    (rf"{_IF_MARKER}pass `ignore_index=(?P=marker)` to the loss", _ignored),
    (
        rf"{_IF_MARKER}give those places a valid index first, and mask them out afterwards"
        r"(?:\. Their label is then -100)?",
        _given_valid_index,
    ),
    (
        "That row is fully masked, and a softmax over nothing is NaN",
        lambda case: _makes_the_nan(case, "softmax"),
    ),
    (
        r"That slice is empty, and is divided by at \S+:\d+",
        lambda case: _makes_the_nan(case, "div"),
    ),
    ("Unmask one position|Give it an entry", _unmasked),
    ("or add a small epsilon to the divisor", lambda case: _makes_the_nan(case, "div")),
    ("Nothing there counts|or skip such samples", lambda case: case.draw.kind == "masked row"),
    ("Go back to a checkpoint.*", lambda _: False),
)
