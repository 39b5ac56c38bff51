"""Recognises masks, and the filler that pads the rows of an array."""

import numpy as np

from badbatch.batch.array import Array, Integers
from badbatch.batch.tree import Node

HIDING_SCORE = -1e4  # an additive mask holds 0 where it shows, and at most this where it hides
LEAST_PADDING = 3  # fewer equal values at the ends of rows may be chance


def is_mask(node: Node) -> bool:
    """Whether an array holds only 0 and 1, or only 0 and scores that hide a position."""

    def fits(values: Array) -> bool:
        others = values[values != 0]
        return bool(np.all(others == 1) or np.all(others <= HIDING_SCORE))

    values = node.numbers() if node.is_array and node.shape else None
    # The first values rule out most tensors, and spare a pass over a large one.
    return values is not None and fits(values.flat[:64]) and fits(values)


def is_padding_mask_of(mask: Node, data: Node) -> bool:
    """Whether `data` holds one filler value on one side of a 2-D mask, and mostly not the other."""
    flags, values = mask.numbers(), data.numbers()
    if flags is None or values is None or flags.ndim != 2 or values.shape[:2] != flags.shape:
        return False
    return bool(values.size) and real_side(flags != 0, as_rows(values, 0, 1)) is not None


def is_padded(node: Node, rows: int, dim: int) -> bool:
    """Whether the rows of an array, taken along `rows`, end in a filler along `dim`."""
    values = node.numbers()
    if values is None or not values.size:
        return False
    lines = as_rows(values, rows, dim)
    if is_mask(node):
        return run_lengths(full_side(lines[..., 0] != 0)) is not None
    return lengths_by_filler(lines) is not None


def lengths_by_filler(rows: Array) -> Integers | None:
    """Returns the lengths of `[rows, positions, features]`, if one value pads the same end."""
    for lines in (rows, rows[:, ::-1]):
        fillers, counts = np.unique(lines[:, -1, 0], return_counts=True)
        filler = fillers[counts.argmax()]
        real = ~np.all(np.isnan(lines) if filler != filler else lines == filler, axis=2)
        padding = real[:, ::-1].argmax(1)
        inside = (~real).sum() - padding.sum()  # fillers among the real values
        # One filler at the end of every row is more likely an end-of-text token.
        is_clear = padding.max() > 1 and padding.sum() >= LEAST_PADDING + 4 * inside
        if is_clear and real.any(1).all():
            lengths: Integers = real.shape[1] - padding
            return lengths
    return None


def as_rows(values: Array, rows: int, dim: int) -> Array:
    """Returns the values as `[rows, positions, features]`, with the positions along `dim`."""
    moved = np.moveaxis(values, (rows, dim), (0, 1))
    return moved.reshape(*moved.shape[:2], -1)


def real_side(flags: Array, data: Array) -> Array | None:
    """Returns the mask or its inverse: the one outside of which `data` is a single filler."""
    for real in (flags, ~flags):
        hidden = data[~real]
        if not hidden.size or not real.any() or np.any(hidden != hidden.flat[0]):
            continue
        if np.mean(data[real] != hidden.flat[0]) > 0.5:
            return real
    return None


def full_side(flags: Array) -> Array | None:
    """Returns the mask or its inverse: the one that covers the longest row and part of each."""
    sides = (real for real in (flags, ~flags) if real.all(1).any() and real.any(1).all())
    return next((real for real in sides if not real.all()), None)


def run_lengths(real: Array | None) -> Integers | None:
    """Returns each row's count of real positions, if they all lie at the same end of the rows."""
    if real is None:
        return None
    lengths: Integers = real.sum(1)
    at_start = np.arange(real.shape[1]) < lengths[:, None]
    return lengths if np.all(real == at_start) or np.all(real[:, ::-1] == at_start) else None
