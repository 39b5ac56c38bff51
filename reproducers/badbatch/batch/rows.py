"""Tells which axis is the batch axis, and which row of the batch a cell belongs to.

A probe shows that dimensions are cut together, but not which of them counts samples. That is read
from the batch: lengths, offsets, labels and padding all have one entry or one run per sample.
Without such evidence the outermost axis is taken, as is the convention. A wrong row sends the user
to the wrong sample, so the answer is None where readings conflict.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from badbatch.batch.cut import Cell
from badbatch.batch.dependent_fields import integers
from badbatch.batch.padding import is_mask, is_padded
from badbatch.batch.tree import Node

if TYPE_CHECKING:
    from badbatch.batch.layout import Layout


def find_batch_axis(layout: "Layout") -> int | None:
    """Implements `Layout.batch_axis`. The first kind of evidence that names an axis decides."""
    names = [axis.name for axis in layout.axes]
    if "batch" in names:
        return names.index("batch")
    if layout.has_one_row:
        return None
    possible = set(range(len(layout.axes))) - set(_never_samples(layout))
    for evidence in (_described_rows, _labelled, _sequence_first, _outermost):
        if votes := Counter(n for n in evidence(layout) if n in possible).most_common(2):
            is_tie = len(votes) == 2 and votes[0][1] == votes[1][1]
            if not is_tie:
                return votes[0][0]
            possible &= set(evidence(layout))
    return None


def has_one_row(layout: "Layout") -> bool:
    """Whether the batch is a single sample, whose batch dimension has size 1 and is no axis."""
    leaves = _data_leaves(layout)
    sized = [leaf for leaf in leaves if np.prod(leaf.shape) > 1]
    targets = [leaf for leaf in leaves if leaf.is_target]
    if not sized:
        return bool(leaves)
    if any(_is_single(layout, leaf) for leaf in targets):
        return all(_is_single(layout, leaf) for leaf in targets)
    first = sized[0]
    if not _is_single(layout, first):
        return False
    if first.within and first.path == f"{first.within[0][0]}[0]" and first.is_array:
        return False  # `[x]` is also how a loader wraps a whole batch
    # Position ids of `[1, length]` are shared by all the rows of `[rows, length]`.
    return not any(
        len(other.shape) > 1 and other.shape[0] > 1 and other.shape[1:2] == first.shape[1:2]
        for other in sized
        if not other.within and not first.within and other.shape[0] != other.shape[-1]
    )


def row_of(layout: "Layout", cell: Cell) -> int | None:
    """Implements `Layout.row_of`."""
    leaf, batch = layout.nodes[cell[0]], layout.batch_axis
    if batch is None:
        return 0 if layout.has_one_row and _is_of_the_one_row(layout, leaf) else None
    indices = layout.indices_at(cell)
    if batch in indices:
        return None if _order_is_unknown(layout, leaf, batch) else indices[batch]
    return _row_of_edge(layout, indices, batch)


def _never_samples(layout: "Layout") -> Iterator[int | None]:
    """Yields the axes of flat items, graphs, characters, sets, ragged parts and lookup tables."""
    yield from (number for graph in layout.graphs for number in (graph.nodes, graph.edges))
    yield from (layout.axis_at((graph.path, 1 - graph.dim)) for graph in layout.graphs)
    yield from (each.flat for each in layout.segments)
    for number, axis in enumerate(layout.axes):
        # Items that each point to an image may be its boxes, or samples that share it.
        for each in axis.dependents:
            to_images = each.target[1] == 0 and len(layout.nodes[each.target[0]].shape) > 3
            if each.kind == "positions" and to_images and layout.axis_at((each.path, 0)) != number:
                yield layout.axis_at((each.path, 0))
        nodes = [layout.nodes[dim.paths[0]] for dim in axis.dims]
        is_indexed = any(
            dependent.kind in ("offsets", "counts")
            or (dependent.kind == "positions" and layout.axis_at((dependent.path, 0)) != number)
            for dependent in axis.dependents
        )
        is_text = any(isinstance(node.value, str | bytes) for node in nodes)
        is_set = all(node.is_set for node in nodes)
        if is_indexed or is_text or is_set or any(dim.ragged for dim in axis.dims):
            yield number


def _described_rows(layout: "Layout") -> Iterator[int | None]:
    """Yields the axes that have a length, or a run of flat items, for each index."""
    yield from (x.rows for x in layout.segments if not layout.nodes[x.dependent.path].within)
    for number, axis in enumerate(layout.axes):
        for dependent in axis.dependents:
            leaf = layout.nodes[dependent.path]
            is_vector = dependent.kind == "lengths" and len(leaf.shape) == 1 and not leaf.within
            if is_vector and (own := layout.axis_at((leaf.path, 0))) != number:
                yield own


def _labelled(layout: "Layout") -> Iterator[int | None]:
    """Yields the axes along which the targets are a vector, and the inputs also run."""
    for leaf in _data_leaves(layout):
        number = _leading_axis(layout, leaf)
        if leaf.is_target and len(leaf.shape) == 1 and number is not None:
            others = (layout.nodes[dim.paths[0]] for dim in layout.axes[number].dims)
            if not all(other.is_target for other in others):
                yield number


def _sequence_first(layout: "Layout") -> Iterator[int | None]:
    """Yields the second axis of the first input, if the batch shows it to be `[length, batch]`."""
    leaves = [leaf for leaf in _data_leaves(layout) if not leaf.within]
    matrices = (leaf for leaf in leaves if len(leaf.shape) > 1 and leaf.shape[0] > 1)
    first = next((leaf for leaf in matrices if not is_mask(leaf)), None)
    if first is None or len(first.shape) > 3:
        return
    outer, inner = layout.axis_at((first.path, 0)), layout.axis_at((first.path, 1))
    if inner is None or inner == outer:
        return

    def axes_of(leaf: Node) -> list[int | None]:
        return [layout.axis_at((leaf.path, dim)) for dim in range(min(2, len(leaf.shape)))]

    def shows_it(leaf: Node) -> bool:
        axes = axes_of(leaf)
        if axes == [inner]:  # labels, unless they ascend as positions do
            values = integers(leaf)
            return values is not None and not is_mask(leaf) and bool(np.diff(values).min() < 0)
        if axes == [inner, outer]:  # the `[batch, length]` padding mask of `nn.Transformer`
            return len(leaf.shape) == 2 and is_mask(leaf)
        if axes == [outer, inner]:
            return is_padded(leaf, 1, 0) and not is_padded(leaf, 0, 1)
        # A second sequence of another length. Two matrices may share their features instead.
        is_sequence = len(leaf.shape) == 3 or integers(leaf) is not None
        return axes[1:] == [inner] and axes[0] not in (None, inner) and is_sequence

    if any(map(shows_it, leaves)) and not any(axes_of(leaf) == [outer] for leaf in leaves):
        yield inner


def _outermost(layout: "Layout") -> Iterator[int | None]:
    """Yields the leading axis of each leaf, except those that lie inside another leaf's rows."""
    leaves = _data_leaves(layout)
    if _may_be_one_image(leaves):
        return
    leading = {leaf.path: _leading_axis(layout, leaf) for leaf in leaves}
    inner: set[int | None] = set()
    seen: set[int | None] = set()
    for leaf in leaves:
        own = {layout.axis_at((leaf.path, dim)) for dim in range(len(leaf.shape))}
        # A recurrent state of `[layers, batch, width]` does not make the batch an inner axis.
        inner |= own - {leading[leaf.path]} - (seen if leading[leaf.path] is None else set())
        seen |= own
    yield from (number for number in leading.values() if number not in inner)


def _may_be_one_image(leaves: list[Node]) -> bool:
    """Whether the largest leaf is `[1, channels, height, width]`, as beside a table of boxes."""
    largest = max(leaves, key=lambda leaf: int(np.prod(leaf.shape)), default=None)
    if largest is None or largest.within or len(largest.shape) < 4:
        return False
    return largest.shape[0] == 1 and not is_mask(largest)


def _leading_axis(layout: "Layout", leaf: Node) -> int | None:
    """Returns the axis of the outermost list around a leaf that is cut, or of its dimension 0."""
    places = [*((outer, 0) for outer, _ in leaf.within), (leaf.path, 0)]
    return next((layout.axis_at(place) for place in places if place in layout.owners), None)


def _data_leaves(layout: "Layout") -> list[Node]:
    """Returns the arrays that have a dimension, and the other leaves that lie along an axis."""
    return [
        leaf
        for leaf in layout.root.leaves()
        if (leaf.is_array and leaf.shape) or _leading_axis(layout, leaf) is not None
    ]


def _is_single(layout: "Layout", leaf: Node) -> bool:
    """Whether the outermost list around a leaf, or else its dimension 0, has size 1."""
    outermost = layout.nodes[leaf.within[0][0]] if leaf.within else leaf
    if leaf.within and leaf.is_target and leaf.path == f"{outermost.path}[0]":
        return outermost.shape == (1,) and leaf.shape[:1] == (1,)
    return outermost.shape[:1] == (1,)


def _is_of_the_one_row(layout: "Layout", leaf: Node) -> bool:
    """Whether a leaf is data of the only sample, and not a table that came with it."""
    if leaf.is_target or _is_single(layout, leaf) or leaf.shape[1:2] == (1,):
        return True
    number = _leading_axis(layout, leaf)
    dims = () if number is None else layout.axes[number].dims
    return any(_is_single(layout, layout.nodes[dim.paths[0]]) for dim in dims)


def _order_is_unknown(layout: "Layout", leaf: Node, batch: int) -> bool:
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


def _row_of_edge(layout: "Layout", indices: dict[int, int], batch: int) -> int | None:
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
