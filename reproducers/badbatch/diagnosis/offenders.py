"""How many values of the whole batch break the same rule, and in which rows."""

from collections.abc import Iterator

from badbatch.axes.layout import Layout
from badbatch.diagnosis.facts import Facts
from badbatch.replay.outcome import TracedViolation
from badbatch.report import Offenders

MAX_LISTED = 1000


def offenders(facts: Facts) -> Offenders | None:
    if not facts.traced or facts.traced.violation.coordinates is None:
        return None
    layout = facts.layout
    batch = next((n for n, axis in enumerate(layout.axes) if axis.name == "batch"), 0)
    find = _traced_rows if facts.traced.cells else _guessed_rows
    rows = {row for each in facts.violations if layout.axes for row in find(each, layout, batch)}
    cells = [(path, list(at)) for each in facts.violations for path, at in each.cells]
    count = sum(each.violation.count for each in facts.violations)
    return Offenders(count=count, rows=sorted(rows)[:MAX_LISTED], cells=cells[:MAX_LISTED])


def _traced_rows(traced: TracedViolation, layout: Layout, batch: int) -> Iterator[int]:
    for place, indices in traced.spread.items():
        lists = (((outer, 0), (index,)) for outer, index in layout.nodes[place[0]].within)
        for each, found in ((place, indices), *lists):
            axis, dim = layout.owners.get(each, (None, None))
            if dim and axis == batch:
                yield from (index // dim.scale for index in found)
            for segments in layout.segments:
                if (segments.flat, segments.rows) == (axis, batch):
                    yield from map(segments.row_of, found)


def _guessed_rows(traced: TracedViolation, layout: Layout, batch: int) -> Iterator[int]:
    """For a value made inside the model: its first dimension that is as long as the batch."""
    size = layout.axes[batch].size
    return iter(traced.indices[traced.shape.index(size)] if size in traced.shape else ())
