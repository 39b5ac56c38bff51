"""Reads how long each row of a padded batch really is."""

from collections.abc import Iterator

from badbatch.batch.array import Array
from badbatch.batch.layout import Layout
from badbatch.batch.padding import (
    as_rows,
    full_side,
    is_mask,
    lengths_by_filler,
    real_side,
    run_lengths,
)
from badbatch.batch.tree import Node


def real_lengths(layout: Layout, axis: int) -> list[int] | None:
    """Returns each row's length along a padded axis, without the padding.

    None unless a lengths field, a mask or a constant filler shows it clearly. They count in that
    order.
    """
    batch = layout.batch_axis
    if axis == batch:
        return None
    for dependent in layout.axes[axis].dependents:
        leaf = layout.nodes[dependent.path]
        is_vector = dependent.kind == "lengths" and len(leaf.shape) == 1
        has_rows = _row_dim(layout, layout.nodes[dependent.target[0]]) is not None
        if is_vector and has_rows and _row_dim(layout, leaf) == 0:
            # The field may count audio samples where the axis counts frames.
            scale = layout.owners[dependent.target][1].scale
            return [-(-int(length) // scale) for length in dependent.values(leaf)]
    padded = list(_padded_leaves(layout, axis))
    masks = [rows[..., 0] != 0 for leaf, rows in padded if rows.shape[2] == 1 and is_mask(leaf)]
    data = [rows for leaf, rows in padded if not is_mask(leaf)]
    masks = [mask for mask in masks if mask.any() and not mask.all()]
    readings = (
        *(run_lengths(real_side(mask, data[0])) for mask in masks if data),
        *(run_lengths(full_side(mask)) for mask in masks),
        # Only the first tensor is read: labels also hold their filler over a prompt.
        *(lengths_by_filler(rows) for rows in data[:1]),
    )
    return next((each.tolist() for each in readings if each is not None), None)


def _padded_leaves(layout: Layout, axis: int) -> Iterator[tuple[Node, Array]]:
    """Yields each array that has both rows and this axis, as `[rows, positions, features]`."""
    for dim in layout.axes[axis].dims:
        leaf = layout.nodes[dim.paths[0]]
        rows, values = _row_dim(layout, leaf), leaf.numbers()
        is_plain = len(dim.paths) == 1 and dim.size == dim.axis_size
        if is_plain and rows is not None and rows != dim.dim and values is not None and values.size:
            yield leaf, as_rows(values, rows, dim.dim)


def _row_dim(layout: Layout, leaf: Node) -> int | None:
    """Returns the dimension of a leaf that has one entry for each row of the batch."""
    if layout.batch_axis is None:
        return 0 if layout.has_one_row and leaf.shape[0] == 1 else None
    dims = layout.axes[layout.batch_axis].dims
    return next((d.dim for d in dims if d.paths == (leaf.path,) and d.size == d.axis_size), None)
