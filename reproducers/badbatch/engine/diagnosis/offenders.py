"""Counts the values of the whole batch that break the same rule, and finds their rows."""

from badbatch.batch.cut import Cell
from badbatch.batch.lengths import real_lengths
from badbatch.batch.rows import row_of
from badbatch.contract.report import Offenders
from badbatch.engine.diagnosis.claims import BadValues, Claim, TooLong
from badbatch.engine.diagnosis.facts import Facts

MAX_LISTED = 1000


def offenders(facts: Facts, source: Claim | None) -> Offenders | None:
    """Returns None unless values or rows of the batch were shown to be at fault."""
    count = sum(each.violation.count for each in facts.violations)
    if isinstance(source, TooLong) and source.rows:
        lengths = real_lengths(facts.layout, source.axis) or [facts.layout.axes[source.axis].size]
        beyond = sum(lengths[row] - source.passes_at for row in source.rows)
        return Offenders(count=count or beyond, rows=list(source.rows[:MAX_LISTED]))
    if not (isinstance(source, BadValues) and count):
        return None
    cells = _traced_alike(facts, source)
    is_complete = all(each.has_all_cells for each in facts.violations) and cells
    rows = {row_of(facts.layout, cell) for cell in cells or source.cells}
    return Offenders(
        count=len(cells) if is_complete else count,  # one value may reach the call many times
        rows=sorted(row for row in rows if row is not None)[:MAX_LISTED],
        cells=[(path, list(at)) for path, at in (cells or source.cells)[:MAX_LISTED]],
    )


def _traced_alike(facts: Facts, source: BadValues) -> list[Cell]:
    """Returns the cells that the trace leads to, if it leads to the very one that was blamed."""
    traced = list(dict.fromkeys(cell for each in facts.violations for cell in each.cells))
    # A NaN may spread to other places on its way, and the trace would blame those too.
    was_spread = facts.nan_origin and not source.verbatim
    return [] if was_spread or set(traced).isdisjoint(source.cells) else traced
