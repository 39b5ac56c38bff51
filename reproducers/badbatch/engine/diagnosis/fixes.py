"""Proposes fixes for common kinds of fault. `engine.diagnose` tries each before it is offered.

To add one, write a function that takes the facts and the established source, and list it below.
A run cannot show what the user meant, so a fix that rests on that begins with "If".
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from badbatch.batch.cut import Plan
from badbatch.contract.failure import Kind
from badbatch.engine.diagnosis.claims import BadValues, BadWeight, Claim, GrowingLoss, TooLong
from badbatch.engine.diagnosis.facts import Array, Facts
from badbatch.engine.diagnosis.regions import blank_region
from badbatch.guards.rules.recurrent import STEPS
from badbatch.guards.violation import Violation, number
from badbatch.replay.patches import FewerNewTokens, Float32, IgnoreIndex, LargerTable, Patch
from badbatch.search.kept import Kept

MAX_EDITS = 20_000
MAX_RESERVED = 8  # first rows of a position table that a model may keep for padding
_MARKERS = {-100: "a label to ignore", 255: "a void pixel", -1: "padding or a gap"}


@dataclass(frozen=True)
class Proposal:
    text: str
    plan: Plan | None  # the batch of a trial that applies it, or None if no trial can
    patches: tuple[Patch, ...] = ()


Proposer = Callable[[Facts, Claim | None, Violation], Iterator[Proposal]]


def proposals(facts: Facts, source: Claim | None) -> Iterator[Proposal]:
    """Yields the fixes that fit the evidence, the likeliest first."""
    if isinstance(source, GrowingLoss):
        yield Proposal("Lower the learning rate, or clip the gradients.", None)
        return
    if not facts.traced:
        if isinstance(source, TooLong) and source.axis != facts.layout.batch_axis:
            yield _truncated(facts, source.axis, source.passes_at)
        return
    if facts.failure.kind == Kind.ACCESS_OUT_OF_BOUNDS:
        yield _bounded_access(source)
        return
    traced = facts.violation_from(source.cells[0]) if isinstance(source, BadValues) else None
    for propose in _PROPOSERS:
        yield from propose(facts, source, (traced or facts.traced).violation)


def _bounded_access(source: Claim | None) -> Proposal:
    if isinstance(source, BadValues):
        text = f"The kernel trusts {source.cells[0][0]}. If that value is wrong, correct the data. "
        return Proposal(text + "If it is allowed, give the access a `mask`.", None)
    text = "If the last block can reach past the tensor's end, give the access a `mask`. "
    return Proposal(
        text + "Otherwise check the grid, and the sizes and strides that it is given.", None
    )


def _bad_weight(facts: Facts, source: Claim | None, _: Violation) -> Iterator[Proposal]:
    if isinstance(source, BadWeight):
        text = (
            f"Go back to a checkpoint in which {source.name} is finite, and look for the first "
            "step whose loss or gradients were not."
        )
        yield Proposal(text, source.control.plan, source.control.patches)


def _empty_mask(facts: Facts, source: Claim | None, _: Violation) -> Iterator[Proposal]:
    if not (isinstance(source, BadValues) and source.control and facts.nan_origin):
        return
    region, op = blank_region(facts, source.cells), facts.nan_origin.op
    if region and "softmax" in op and region.value == region.value:
        text = "That row is fully masked, and a softmax over nothing is NaN. Unmask one position."
        yield Proposal(text, source.control.plan)
    elif region and op == "aten.div" and region.value == 0:
        text = "That slice is empty, and is divided by. Give it an entry, or leave its row out."
        yield Proposal(text, source.control.plan)


def _half_precision(facts: Facts, _: Claim | None, violation: Violation) -> Iterator[Proposal]:
    precision = facts.traced and facts.traced.precision
    exact_to, high = 2048 if precision == "float16" else 256, violation.valid[1]
    is_rounding = exact_to <= high < violation.value <= high * (1 + 2 / exact_to)
    if precision and is_rounding and not facts.nan_origin:
        text = (
            f"{precision} holds whole numbers exactly only up to {exact_to}, and can round an "
            "index up. Compute it in float32."
        )
        yield Proposal(text, _smallest(facts), (Float32(),))


def _grid_limit(facts: Facts, _: Claim | None, violation: Violation) -> Iterator[Proposal]:
    if violation.kind is Kind.SIZE_LIMIT and violation.argument == STEPS:
        most = number(violation.valid[1])
        text = f"Run it on chunks of at most {most} steps, and pass the state on."
        yield Proposal(text, None)
    if violation.kind is not Kind.LAUNCH_LIMIT:
        return
    if violation.value < violation.valid[0]:
        yield Proposal("Skip an empty slice before it reaches this call.", None)
    else:
        text = f"Call {violation.op} on chunks, so that {violation.argument} is at most "
        yield Proposal(f"{text}{number(violation.valid[1])}.", None)


def _alignment(facts: Facts, _: Claim | None, violation: Violation) -> Iterator[Proposal]:
    if violation.kind is Kind.ALIGNMENT_LIMIT:
        yield Proposal("Pass a `.clone()` of each view, which starts at an aligned address.", None)
    elif violation.multiple_of:
        yield Proposal(f"Pad each group to a multiple of {violation.multiple_of}.", None)


def _marker(facts: Facts, source: Claim | None, violation: Violation) -> Iterator[Proposal]:
    if (values := _refused_leaf(facts, source)) is None:
        return
    assert isinstance(source, BadValues)
    marker, high = facts.value_at(source.cells[0]), violation.valid[1]
    is_alone = np.unique(values[values > high]).size <= 1  # and not one of many that are too large
    if not (isinstance(marker, int) and marker in _MARKERS and marker != high + 1 and is_alone):
        return
    start = f"If {marker} marks {_MARKERS[marker]},"
    if "nll_loss" not in violation.op:
        text = f"{start} give those places a valid index first, and mask them out afterwards."
        yield Proposal(text, source.control.plan if source.control else None)
    elif np.unique(values[values < 0]).size <= (marker < 0):  # or another label is ignored now
        text = f"{start} pass `ignore_index={marker}` to the loss."
        yield Proposal(text, _smallest(facts), (IgnoreIndex(marker),))


def _counted_from_one(
    facts: Facts, source: Claim | None, violation: Violation
) -> Iterator[Proposal]:
    if (values := _refused_leaf(facts, source)) is None:
        return
    assert isinstance(source, BadValues)
    values, count = values[values >= 0], violation.valid[1] + 1
    # Among few values, the lack of a 0 may be chance.
    is_telling = count > 1 and (1 - 1 / count) ** values.size < 0.05
    if is_telling and (values.min(), values.max()) == (1, count):
        path, plan = source.cells[0][0], _smallest(facts)
        kept = facts.kept_cells(path, MAX_EDITS)
        edits = {cell: facts.value_at(cell) - 1 for cell in kept if facts.value_at(cell) > 0}
        text = (
            f"The values run from 1 to {number(count)}, with no 0. If they are counted from 1, "
            "subtract 1 from them."
        )
        yield Proposal(text, replace(plan, edits=edits))


def _new_tokens(facts: Facts, source: Claim | None, violation: Violation) -> Iterator[Proposal]:
    """Only where the step calls `generate` does this change anything, and so pass its trial."""
    if isinstance(source, TooLong) and source.axis != facts.layout.batch_axis:
        prompt, positions = facts.layout.axes[source.axis].size, int(violation.valid[1]) + 1
        if "embedding" in violation.op and max(source.passes_at, prompt) < positions:
            room = positions - prompt
            text = (
                f"The prompt takes {prompt} of the model's {positions} positions. Pass "
                f"`max_new_tokens={room}` or fewer to `generate`, or shorten the prompt."
            )
            yield Proposal(text, Plan(), (FewerNewTokens(room),))


def _truncation(facts: Facts, source: Claim | None, violation: Violation) -> Iterator[Proposal]:
    layout, found = facts.layout, None
    if isinstance(source, TooLong) and source.axis != layout.batch_axis:
        found = source.axis, source.passes_at
    elif (values := _refused_leaf(facts, source)) is not None and values.ndim:
        assert isinstance(source, BadValues)
        owner = layout.owners.get((source.cells[0][0], values.ndim - 1))
        are_positions = values.shape[-1] > 8 and np.mean(np.diff(values) == 1) > 0.5
        if owner and are_positions:
            found = owner[0], int(np.argwhere(values > violation.valid[1])[:, -1].min(initial=0))
    if found and found[1]:
        axis, length = found
        yield _truncated(facts, axis, length, _first_position(facts, violation, axis, length))


def _truncated(facts: Facts, axis: int, length: int, start: int = 0) -> Proposal:
    layout = facts.layout
    whole = [Kept.first(length if n == axis else x.size) for n, x in enumerate(layout.axes)]
    verb = f"The positions start at {start}. If that is meant, truncate"
    text = f"{verb if start > MAX_RESERVED else 'Truncate'} the batch to {length} positions along "
    return Proposal(f"{text}{layout.axes[axis].name}.", layout.plan(layout.settle(tuple(whole))))


def _first_position(facts: Facts, violation: Violation, axis: int, passes_at: int) -> int:
    """Returns the offset of the positions, as in a cache, if both lengths give the same one."""
    top = max((value for each in facts.violations for value in each.values), default=0)
    start = int(violation.valid[1]) + 1 - passes_at
    return start if top + 1 - facts.layout.axes[axis].size == start else 0


def _larger_table(facts: Facts, source: Claim | None, violation: Violation) -> Iterator[Proposal]:
    if _refused_leaf(facts, source) is None or "embedding" not in violation.op:
        return
    assert facts.traced
    offending = [value for each in facts.violations for value in each.values]
    table = facts.layer(violation.module) if violation.module else "the table"
    rows, top = int(violation.valid[1]) + 1, max(offending)
    if violation.count > np.prod(facts.traced.shape) / 2 and violation.count > 8 and top > 2 * rows:
        text = (
            f"Most of these ids are out of range, up to {top}. Check that they are meant for "
            f"{table}, and not for another table."
        )
        yield Proposal(text, None)
    elif rows <= min(offending) and top < rows + max(8, rows // 50):
        start = f"If ids were added without resizing {table}, give it at least {top + 1} rows"
        hint = ""
        if isinstance(source, BadValues) and "input_ids" in source.cells[0][0]:
            hint = " In transformers, call `model.resize_token_embeddings(len(tokenizer))`."
        for head in (False, True):
            text = f"{start}{', and the output layer too' if head else ''}.{hint}"
            yield Proposal(text, _smallest(facts), (LargerTable(rows, int(top) + 1, head),))


def _refused_leaf(facts: Facts, source: Claim | None) -> Array | None:
    """Returns the integer leaf of the whole batch whose own value the operator refuses."""
    if not (isinstance(source, BadValues) and source.verbatim):
        return None
    values, traced = facts.values(source.cells[0][0]), facts.violation_from(source.cells[0])
    value = facts.value_at(source.cells[0])
    is_refused = traced and traced.values and traced.values[0] <= value <= traced.values[-1]
    return values if is_refused and values.dtype.kind in "iu" else None


def _smallest(facts: Facts) -> Plan:
    return facts.layout.plan(facts.best)


_PROPOSERS: tuple[Proposer, ...] = (
    _bad_weight,
    _empty_mask,
    _half_precision,
    _grid_limit,
    _alignment,
    _marker,
    _counted_from_one,
    _new_tokens,
    _truncation,
    _larger_table,
)
