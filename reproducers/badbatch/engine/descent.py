"""Decides whether the values that offend in a cut batch descend from those of the whole batch.

A cut can make a violation of its own at the very same call: it shortens the table that an index
points into, or it drops the image that a box belongs to. Such a batch would go on failing after
the user's real fix, and so is no smaller form of their bug.
"""

from collections.abc import Sequence

from badbatch.contract.failure import Kind
from badbatch.replay.outcome import TracedViolation


def why_made_by_cut(
    cut: TracedViolation, whole: Sequence[TracedViolation], has_all: bool
) -> str | None:
    """Returns why `cut` is of the cut's own making, or None if it descends from one of `whole`.

    `has_all` says that `whole` holds every violation of that call in the whole batch.
    """
    alike = [each for each in whole if each.slot == cut.slot]
    if not alike:
        return f"another argument offends: {cut.violation.summary}"
    if cut.violation.kind is Kind.ACCESS_OUT_OF_BOUNDS and has_all and _has_new_cell(cut, alike):
        return f"a value that was healthy now leads outside: {cut.violation.summary}"
    if cut.nan_origin or not cut.values or any(value != value for value in cut.values):
        return None  # a NaN is judged by where it was made, and a size by nothing else
    if has_all and _has_new_cell(cut, alike):
        return f"a value that was healthy now offends: {cut.violation.summary}"
    if cut.is_in_item and _has_only_old_cells(cut, alike):
        return None  # its own limit is its item's, which dropping the other items does not move
    if not all(_is_like(value, cut, alike) for value in (cut.values[0], cut.values[-1])):
        return f"the cut has moved the limit under a value: {cut.violation.summary}"
    return None


def _has_new_cell(cut: TracedViolation, whole: Sequence[TracedViolation]) -> bool:
    if not all(each.has_all_cells for each in whole):
        return False
    offended = {cell for each in whole for cell in each.cells}
    paths = {path for path, _ in offended}
    # The trace follows one operand of each call, and at size 1 it may come to follow another.
    return any(cell[0] in paths and cell not in offended for cell in cut.cells)


def _has_only_old_cells(cut: TracedViolation, whole: Sequence[TracedViolation]) -> bool:
    return cut.has_all_cells and {cell for each in whole for cell in each.cells} >= set(cut.cells)


def _is_like(value: float, cut: TracedViolation, whole: Sequence[TracedViolation]) -> bool:
    """Returns whether `value` is out of range as some value of the whole batch was."""
    distance = _distance(value, cut)
    same_side = [
        (abs(_distance(each, original)), original)
        for original in whole
        for each in original.values
        if (_distance(each, original) > 0) == (distance > 0)
    ]
    if any(original.violation.valid == cut.violation.valid for original in whole):
        return bool(same_side) or cut.verbatim
    # The limit has moved. A value of the batch may be no further out than it was.
    furthest = max((far for far, _ in same_side), default=0)
    if cut.cells or (cut.lookalikes and any(each.lookalikes for each in whole)):
        return abs(distance) <= furthest
    # Where the fault is a relation between sizes, it may be no further out in proportion.
    share = abs(distance) / _width(cut)
    return abs(distance) == furthest or any(share <= far / _width(x) for far, x in same_side)


def _distance(value: float, traced: TracedViolation) -> float:
    """Returns how far above the valid range a value lies; or below it, if negative."""
    low, high = traced.violation.valid
    return value - (low if value < low else high)


def _width(traced: TracedViolation) -> float:
    return max(traced.violation.valid[1] + 1, 1)
