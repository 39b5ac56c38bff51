"""Finds the column of a table that gives each item's row, such as the image number of a box."""

from collections.abc import Iterator

import numpy as np

from badbatch.batch.tree import Node

MAX_COLUMNS = 32  # a wider matrix holds features or tokens, and is no table of items
LEAST_IN_RANGE = 0.9  # the rest may be the bad values that are being looked for


def is_table(leaf: Node) -> bool:
    """Whether a leaf is a narrow matrix or a float vector. Integer vectors are read elsewhere."""
    if not leaf.is_array or not leaf.shape or leaf.shape[0] < 2:
        return False
    if len(leaf.shape) == 1:
        return "float" in str(leaf.value.dtype)
    return len(leaf.shape) == 2 and 0 < leaf.shape[1] <= MAX_COLUMNS


def holds_images(node: Node) -> bool:
    """Whether each index of a node is a whole sample: it is a list, or has over two dimensions."""
    return node.is_list or len(node.shape) > 2


def possible_columns(table: Node, rows: int) -> list[int | None]:
    """Returns the columns that could number `rows` rows, with None for a whole vector.

    Sorted columns come first, since a collate function appends the items of one row at a time.
    Then come those that name more rows.
    """
    columns = _numbering(table, rows) if is_table(table) else ()
    ranked = sorted(columns, key=lambda each: (not each[1], -each[2]))
    return [column for column, _, _ in ranked]


def evident_columns(table: Node, target: Node) -> list[int | None]:
    """Returns the column, if any, whose values alone show that it numbers `target`'s rows."""
    rows = target.shape[0]
    columns = [] if rows == table.shape[0] else list(_numbering(table, rows))
    if not columns or is_all_indices(table, rows):
        return []
    most = max(count for _, _, count in columns)
    # Some images may have no box. A mere matrix could be a lookup table, so it needs more proof.
    is_enough = 2 * most >= rows if holds_images(target) else target.shape[1:] and most == rows > 2
    found = [column for column, ascends, count in columns if ascends and count == most]
    return found[:1] if is_enough else []


def is_all_indices(table: Node, size: int) -> bool:
    """Whether every column of a matrix spans a dimension of `size`, as in a list of edges."""
    values = table.numbers()
    if values is None or values.ndim != 2 or values.shape[1] < 2 or values.dtype.kind == "f":
        return False
    fits = np.mean(values < size, axis=0) >= LEAST_IN_RANGE
    return bool(np.all(fits & (2 * values.max(0).astype(float) >= size)))


def _numbering(table: Node, rows: int) -> Iterator[tuple[int | None, bool, int]]:
    """Yields each column of row numbers, whether it ascends, and how many rows it names."""
    values = table.numbers() if is_table(table) or len(table.shape) == 1 else None
    if values is None or not values.size or values.dtype.kind == "b":
        return
    if values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all():
        return  # a mask, or the targets of several labels
    for number, column in enumerate(values.reshape(len(values), -1).T):
        if not np.all(np.isfinite(column) & (column == np.round(column))):
            continue
        inside = column[(column >= 0) & (column < rows)]
        count = len(np.unique(inside))
        if count > 1 and len(inside) >= LEAST_IN_RANGE * len(column):
            ascends = bool(np.all(inside[1:] >= inside[:-1]))
            yield number if values.ndim == 2 else None, ascends, count
