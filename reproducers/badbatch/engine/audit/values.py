"""Finds every value of the whole batch that is at fault: with those repaired, the failure goes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from badbatch.batch.cell_text import cell_text
from badbatch.batch.cut import Cell
from badbatch.batch.remap import Remap
from badbatch.engine.audit.upheld import Upheld, offenders
from badbatch.engine.audit.whole import Effect, Whole
from badbatch.engine.diagnosis.claims import BadValues, Change, Edits
from badbatch.engine.diagnosis.facts import MAX_CELLS, Facts
from badbatch.engine.diagnosis.regions import blank_region, box_text
from badbatch.output.wording import value_text
from badbatch.replay.outcome import TracedViolation

MAX_ROUNDS = 3  # a repair lets the step reach calls that it had not reached
MAX_ALONE = 256  # rows that are each run by themselves
MAX_REPAIRS = 4


def as_traced(facts: Facts, claim: BadValues) -> Upheld:
    """Returns what the first replay shows of values that reach the operator as they are."""
    edits = _valid_values(facts, claim, facts.violations)
    is_all = all(each.has_all_cells for each in facts.violations)
    count = len(edits) if is_all else sum(each.violation.count for each in facts.violations)
    repair = Change(edits) if is_all else Change(edits, tuple(_remaps(facts, claim)))
    found = offenders(facts.layout, count, [*edits], (), complete=False)
    return Upheld(claim, found, repair=repair)


def refused_values(whole: Whole, claim: BadValues) -> Upheld:
    """Accepts values that the trace leads to, and adds those that the first replay missed."""
    facts, traced = whole.facts, as_traced(whole.facts, claim)
    assert traced.repair and traced.offenders
    if whole.is_costly:
        is_all = whole.shrunk.target.has_seen_all
        return replace(traced, offenders=traced.offenders.model_copy(update={"complete": is_all}))
    hidden = _valid_values(facts, claim, _hidden_by_batching(whole))
    first = replace(traced.repair, edits={**traced.repair.edits, **hidden})
    repair, effect = _widened(whole, first, lambda x: _valid_values(facts, claim, x.same))
    if not effect.is_gone:
        return traced
    count = max(len(repair.edits), traced.offenders.count)
    found = offenders(facts.layout, count, [*repair.edits], (), complete=True)
    return Upheld(claim, found, _control(facts, repair.edits, count, effect), repair)


def needed_values(whole: Whole, claim: BadValues) -> Upheld | None:
    """Keeps those of the claim's repairs that cure the whole batch, if any does."""
    facts, held = whole.facts, list[tuple[Edits, Change, Effect]]()
    for edits in claim.repairs[:MAX_REPAIRS]:
        repair, effect = _widened(whole, Change(edits), _more_like(facts, edits))
        held += [(edits, repair, effect)] if effect.is_gone else []
    if not held:
        return None
    (first, repair, effect), cells = held[0], tuple(cell for each in held for cell in each[0])
    region = blank_region(facts, [*first])
    listed = [*dict.fromkeys([*repair.edits, *(region.cells(facts) if region else ())])]
    found = offenders(facts.layout, len(listed), listed, (), complete=True)
    control = None if whole.cuts else _control(facts, repair.edits, len(repair.edits), effect)
    return Upheld(replace(claim, cells=cells), found, control, None if whole.cuts else repair)


def _widened(
    whole: Whole, repair: Change, more: Callable[[Effect], Edits]
) -> tuple[Change, Effect]:
    effect = whole.after(repair)
    for _ in range(MAX_ROUNDS):
        if effect.is_gone or (found := more(effect)).keys() <= repair.edits.keys():
            break
        repair = replace(repair, edits={**repair.edits, **found})
        effect = whole.after(repair)
    return repair, effect


def _hidden_by_batching(whole: Whole) -> Iterator[TracedViolation]:
    """Runs each graph alone, since in a batch an index past its end lands in the next graph."""
    if whole.facts.traced and whole.facts.traced.is_shifted:
        for row in whole.rows[:MAX_ALONE]:
            yield from whole.only([row]).after().same


def _valid_values(facts: Facts, claim: BadValues, seen: Iterable[TracedViolation]) -> Edits:
    """Returns a value in range for the claim's cell, and each of its field that `seen` leads to."""
    first, traced = claim.cells[0], facts.violation_from(claim.cells[0])
    assert traced
    found = [(traced, first), *((each, cell) for each in seen for cell in each.cells)]
    field = facts.layout.nodes[first[0]].pattern
    return {
        cell: _in_range(facts.value_at(cell), each)
        for each, cell in found
        if facts.layout.nodes[cell[0]].pattern == field
    }


def _in_range(value: float, traced: TracedViolation) -> float:
    low, high = traced.violation.valid
    return high if value > high and not traced.is_shifted else max(low, 0)


def _remaps(facts: Facts, claim: BadValues) -> Iterator[Remap]:
    """Repairs values by their range, where there are too many to list."""
    assert facts.traced
    field = facts.layout.nodes[claim.cells[0][0]].pattern
    for span in facts.offending_spans(facts.traced.violation.valid):
        yield Remap(field, span, _in_range(span[0], facts.traced))


def _more_like(facts: Facts, edits: Edits) -> Callable[[Effect], Edits]:
    """Returns how to find more cells with the fault of these, and give them the same repair."""
    first, good = next(iter(edits.items()))
    paths = [leaf.path for leaf in facts.layout.field_of(facts.layout.nodes[first[0]])]

    def not_finite(_: Effect) -> Edits:
        places = ((x, np.argwhere(~np.isfinite(facts.values(x)))[:MAX_CELLS]) for x in paths)
        return {(path, tuple(at)): good for path, found in places for at in found.tolist()}

    def traced(effect: Effect) -> Edits:
        # A NaN may spread to other places on its way, and the trace would blame those too.
        same = (each for each in effect.same if not each.nan_origin)
        return {cell: good for each in same for cell in each.cells if cell[0] in paths}

    return traced if math.isfinite(facts.value_at(first)) else not_finite


def _control(facts: Facts, edits: Edits, count: int, effect: Effect) -> str:
    """Words the control of a repair. It names exactly the cells that were changed."""
    cells: list[Cell] = [*edits]
    bad, good = ({*map(value_text, x)} for x in (map(facts.value_at, cells), edits.values()))
    box = box_text(cells) if count == len(cells) > 1 else None
    name, is_one = box or cell_text(facts.layout, cells[0]), bool(box) or count == 1
    name += "" if is_one else f" and {count - 1:,} more"
    fails, passes = ("fails", "passes") if is_one else ("fail", "pass")
    if not effect.passes:
        passes = f"{'gets' if is_one else 'get'} past this failure"
    if len(bad) == len(good) == 1:
        return f"{name} {fails} as {bad.pop()}, and {passes} as {good.pop()}"
    return f"{name} {fails}, and {passes} with other values"
