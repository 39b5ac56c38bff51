"""The likely fix for common kinds of fault. Each needs evidence, and the first that has it wins."""

from collections.abc import Callable

import numpy as np

from badbatch.diagnosis.facts import Facts
from badbatch.failure import Kind
from badbatch.guards.violation import Violation, number

Fix = Callable[[Facts, Violation], str | None]

_MARKERS = {-100: "a label that the loss ignores", 255: "a void pixel", -1: "padding or a gap"}


def likely_fix(facts: Facts) -> str | None:
    if facts.traced is None:
        return None
    violation = facts.traced.violation
    return next(filter(None, (fix(facts, violation) for fix in _FIXES)), None)


def _spoiled_weight(facts: Facts, violation: Violation) -> str | None:
    if not (facts.nan_origin and facts.nan_origin.weight):
        return None
    return (
        f"An earlier update likely spoiled {facts.nan_origin.weight}. Go back to a checkpoint without "
        f"{facts.nan_origin.what}, and look for the first step whose loss or gradients were not finite."
    )


def _masked_row(facts: Facts, violation: Violation) -> str | None:
    nan_origin = facts.nan_origin
    masked = (
        nan_origin
        and nan_origin.after
        and (nan_origin.after.cell or "masked_fill" in nan_origin.after.op)
    )
    if (
        nan_origin
        and "softmax" in nan_origin.op
        and (masked or (nan_origin.after and facts.blank_slice))
    ):
        return (
            "A row is likely fully masked, and a softmax over nothing is NaN. Let each query see "
            "at least one key, or mask with a large finite number."
        )
    if nan_origin and nan_origin.op == "aten.div" and facts.blank_slice:
        return (
            "An empty mask likely makes a division by zero. Skip such rows, or clamp the divisor."
        )
    return None


def _half_precision(facts: Facts, violation: Violation) -> str | None:
    assert facts.traced
    precision, high = facts.traced.precision, violation.valid[1]
    exact_to = 2048 if precision == "float16" else 256
    if (
        precision
        and not facts.nan_origin
        and exact_to <= high < violation.value <= high * (1 + 2 / exact_to)
    ):
        return (
            f"{precision} holds whole numbers exactly only up to {exact_to}, so it likely rounded "
            "this index up. Compute it in float32, or clamp it after the cast to an integer."
        )
    return None


def _grid_limit(facts: Facts, violation: Violation) -> str | None:
    if violation.kind != Kind.LAUNCH_LIMIT:
        return None
    if violation.value < violation.valid[0]:
        return "A slice is likely empty. Skip empty chunks before they reach the model."
    return (
        f"The batch likely passes the kernel's grid limit. Call {violation.op} on chunks of at "
        f"most {number(violation.valid[1])}, or use a PyTorch release without this limit."
    )


def _marker(facts: Facts, violation: Violation) -> str | None:
    value = facts.value_at(facts.cell) if facts.cell else None
    if not isinstance(value, int) or value not in _MARKERS or value == violation.valid[1] + 1:
        return None
    if (
        facts.cell
        and np.unique(
            facts.values(facts.cell[0])[facts.values(facts.cell[0]) > violation.valid[1]]
        ).size
        > 1
    ):
        return None  # one of many values that are too large, and no marker
    remedy = "Mask those places out first, or give them a valid index"
    if "nll_loss" in violation.op:
        remedy = f"Pass `ignore_index={value}` to the loss"
    return f"{value} likely marks {_MARKERS[value]}, and is used here as an index. {remedy}."


def _counted_from_one(facts: Facts, violation: Violation) -> str | None:
    values = facts.values(facts.cell[0]) if facts.cell else np.zeros(0, int)
    values, count = values[values >= 0], violation.valid[1] + 1
    # With fewer values than that, the lack of a 0 says nothing.
    if (
        values.dtype.kind in "iu"
        and values.size >= max(count, 8)
        and (values.min(), values.max()) == (1, count)
    ):
        return (
            f"The values run from 1 to {number(count)} with no 0, so they are likely counted "
            "from 1. Subtract 1 from them."
        )
    return None


def _past_the_positions(facts: Facts, violation: Violation) -> str | None:
    assert facts.traced
    rows = violation.valid[1] + 1
    if facts.cell:
        values = facts.values(facts.cell[0])
        counts_up = values.ndim > 0 and values.shape[-1] > 8 and np.mean(np.diff(values) == 1) > 0.5
    else:
        counts_up = facts.shorter_passes and not facts.traced.precision and not facts.nan_origin
    if violation.kind == Kind.INDEX_OUT_OF_RANGE and counts_up and min(facts.traced.values) == rows:
        return (
            f"The sequence is likely too long for {violation.module or 'the model'}, which has "
            f"{number(rows)} positions in all. Truncate it, or make room for more."
        )
    return None


def _table_too_small(facts: Facts, violation: Violation) -> str | None:
    if not facts.cell or "embedding" not in violation.op:
        return None
    values, rows = facts.values(facts.cell[0]), violation.valid[1] + 1
    table, top = violation.module or "the table", int(values.max())
    if np.mean(values >= rows) > 0.5 and top > 2 * rows:
        return (
            f"Most of {facts.cell[0]} is out of range, up to {top}, so it is likely not what "
            f"{table} should be given, or is from another vocabulary."
        )
    if rows <= violation.value <= top < rows + max(8, rows // 50):
        how = f"Give it at least {top + 1} rows."
        if "input_ids" in facts.cell[0]:
            how += " In transformers, call `model.resize_token_embeddings(len(tokenizer))`."
        return f"Ids were likely added without resizing {table}. {how}"
    return None


_FIXES: tuple[Fix, ...] = (
    _spoiled_weight,
    _masked_row,
    _half_precision,
    _grid_limit,
    _marker,
    _counted_from_one,
    _past_the_positions,
    _table_too_small,
)
