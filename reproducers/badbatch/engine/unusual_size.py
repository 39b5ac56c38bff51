"""Finds a size in which the one row that the search has kept stands out from all the others."""

from collections.abc import Iterator

from badbatch.batch.layout import Layout
from badbatch.engine.diagnosis.claims import UnusualSize
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate

FACTOR = 2  # by which it must differ from the nearest of the others


def unusual_size(layout: Layout, best: Candidate) -> UnusualSize | None:
    if layout.batch_axis is None or len(rows := best[layout.batch_axis]) != 1:
        return None
    for axis, where, sizes, items in (*_of_items(layout, rows[0]), *_of_runs(layout, rows[0])):
        size = sizes.pop(rows[0])
        if not (size and sizes):
            continue
        if min(sizes.values()) / FACTOR < size < max(sizes.values()) * FACTOR:
            continue
        nearest = min(sizes.values(), key=lambda each: abs(each - size))
        others = (index for index in range(layout.axes[axis].size) if index not in items)
        # A row that is too small is filled up with copies of its own items.
        usual = Kept.of([*others, *([*items] * (nearest // size + 1))[:nearest]])
        return UnusualSize(rows[0], where, size, nearest, axis, usual)
    return None


Sizes = tuple[int, str, dict[int, int], Kept]
"""An axis, where to read its size in the row, that size in each row, and the row's indices."""


def _of_items(layout: Layout, row: int) -> Iterator[Sizes]:
    """Yields the axes of the row's own tensors, where the batch is a list."""
    for number, axis in enumerate(layout.axes):
        dim, leaf = axis.dims[0], layout.nodes[axis.dims[0].paths[0]]
        if not (dim.ragged and leaf.within and leaf.within[0][1] == row):
            continue
        if layout.axis_at((leaf.within[0][0], 0)) == layout.batch_axis and dim.size == axis.size:
            alike = (x for x in layout.nodes.values() if x.pattern == leaf.pattern)
            sizes = {x.within[0][1]: x.shape[dim.dim] for x in alike if x.shape[dim.dim :]}
            where = f"dimension {dim.dim} of {leaf.path}" if dim.dim else leaf.path
            yield number, where, sizes | {row: dim.size}, Kept.first(dim.size)


def _of_runs(layout: Layout, row: int) -> Iterator[Sizes]:
    """Yields the flat axes, which offsets or counts divide among the rows."""
    for each in (x for x in layout.segments if x.rows == layout.batch_axis):
        sizes = {x: len(each.items_of(Kept.of([x]))) for x in range(layout.axes[each.rows].size)}
        field = each.dependent
        cell = field.path if field.kind == "rows" else f"{field.path}[{row}]"
        yield each.flat, f"row {row} (see {cell})", sizes, each.items_of(Kept.of([row]))
