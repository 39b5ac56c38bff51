"""Defines `Upheld`, what the report may say of a claim that the whole batch has borne out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from badbatch.batch import batch_axis
from badbatch.batch.cut import Cell
from badbatch.batch.layout import Layout
from badbatch.batch.rows import row_of
from badbatch.contract.report import Offenders
from badbatch.engine.diagnosis.claims import Change, Claim

MAX_LISTED = 1000


@dataclass(frozen=True)
class Upheld:
    source: Claim | None = None
    offenders: Offenders | None = None
    control: str | None = None  # of the whole batch
    repair: Change | None = None  # the offending values replaced by good ones


def offenders(
    layout: Layout, count: int, cells: Sequence[Cell], rows: Iterable[int], complete: bool
) -> Offenders:
    """`rows` are those at fault beside the rows of `cells`."""
    every = {*rows, *(row_of(layout, cell) for cell in cells)}
    known = sorted(row for row in every if row is not None)[:MAX_LISTED]
    axis = layout.batch_axis
    is_guess = known and axis is not None and batch_axis.is_guessed(layout, axis)
    dim = layout.axes[axis].dims[0] if is_guess and axis is not None else None
    return Offenders(
        count=count,
        rows=known,
        cells=[(path, list(at)) for path, at in cells[:MAX_LISTED]],
        complete=complete,
        guessed_rows=f"dimension {dim.dim} of {dim.label}" if dim else None,
    )
