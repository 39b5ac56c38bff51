"""Tells which row of the batch a cell belongs to."""

from badbatch.batch.batch_axis import is_single, leading_axis
from badbatch.batch.cut import Cell
from badbatch.batch.dependent_fields import integers
from badbatch.batch.layout import Layout
from badbatch.batch.tree import Node


def row_of(layout: Layout, cell: Cell) -> int | None:
    """Returns the sample of the batch as given that a cell belongs to.

    None if it belongs to no sample, as in a lookup table, or if that cannot be told.
    """
    leaf, batch = layout.nodes[cell[0]], layout.batch_axis
    if batch is None:
        return 0 if layout.has_one_row and _is_of_the_one_row(layout, leaf) else None
    indices = layout.indices_at(cell)
    if batch in indices:
        return None if _order_is_unknown(layout, leaf, batch) else indices[batch]
    return _row_of_edge(layout, indices, batch)


def _is_of_the_one_row(layout: Layout, leaf: Node) -> bool:
    """Whether a leaf is data of the only sample, and not a table that came with it."""
    if leaf.is_target or is_single(layout, leaf) or leaf.shape[1:2] == (1,):
        return True
    number = leading_axis(layout, leaf)
    dims = () if number is None else layout.axes[number].dims
    return any(is_single(layout, layout.nodes[dim.paths[0]]) for dim in dims)


def _order_is_unknown(layout: Layout, leaf: Node, batch: int) -> bool:
    """Whether a leaf has several entries per row, and nothing shows that they are neighbours.

    A model usually runs whether `[rows * k]` is cut by rows or by blocks, so a probe cannot tell.
    A `[rows, k]` elsewhere in the batch shows that it was flattened, which keeps rows together.
    """
    paths = {leaf.path}
    for each in layout.segments:
        if each.rows == batch and each.flat == layout.axis_at((leaf.path, 0)):
            paths.add(each.dependent.path)
    dims = layout.axes[batch].dims
    widths = {layout.nodes[dim.paths[0]].shape[1:2] for dim in dims if dim.scale == 1}
    return any(d.scale > 1 and (d.scale,) not in widths and paths & {*d.paths} for d in dims)


def _row_of_edge(layout: Layout, indices: dict[int, int], batch: int) -> int | None:
    """Returns the graph that an edge belongs to, if its valid ends agree on one."""
    for graph in layout.graphs:
        pairs = integers(layout.nodes[graph.path])
        for each in layout.segments:
            is_linked = (each.flat, each.rows) == (graph.nodes, batch)
            if is_linked and pairs is not None and graph.edges in indices:
                ends = pairs.take([indices[graph.edges]], axis=graph.dim).flat
                rows = {each.row_of(int(node)) for node in ends} - {-1}
                return rows.pop() if len(rows) == 1 else None
    return None
