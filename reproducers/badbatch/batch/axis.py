"""The parts that a layout is made of: dimensions, axes, and the rows of a flat axis."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from badbatch.batch.array import Integers
from badbatch.batch.dependent_fields import DependentField, indices_of
from badbatch.batch.tree import Place
from badbatch.search.kept import Kept


@dataclass(frozen=True)
class Dim:
    """One dimension of a node, or the same one in every item of a list or column of a frame."""

    label: str  # the path, or the pattern that covers all `paths`
    paths: tuple[str, ...]
    dim: int
    size: int
    ragged: bool = False  # its size differs from one list item to the next
    scale: int = 1  # entries per index of the axis, such as audio samples per frame
    extra: int = 0  # entries after the last index, such as the closing offset
    blocks: int = 1  # how often the whole axis repeats, such as once per key of a jagged tensor

    def __str__(self) -> str:
        return f"{self.label}:{self.dim}"

    @property
    def places(self) -> Iterator[Place]:
        return ((path, self.dim) for path in self.paths)

    @property
    def axis_size(self) -> int:
        return (self.size - self.extra) // (self.scale * self.blocks)

    def entries(self, kept: Kept) -> Kept:
        """Converts kept indices of the axis to kept indices of this dimension."""
        spans = [
            ((first + start) * self.scale, (first + stop) * self.scale)
            for first in (block * self.axis_size for block in range(self.blocks))
            for start, stop in kept.spans
        ]
        end = spans[-1][1] if spans else 0
        return Kept.joining([*spans, (end, end + self.extra)])

    def index_of(self, entry: int) -> int:
        """Converts an index of this dimension to an index of the axis."""
        return min(entry, self.size - self.extra - 1) // self.scale % self.axis_size


Group = tuple[Dim, ...]


@dataclass(frozen=True)
class Axis:
    """Dimensions that are cut together, and the dependent fields that describe them."""

    dims: Group
    dependents: tuple[DependentField, ...] = ()
    name: str = ""

    @property
    def size(self) -> int:
        return self.dims[0].axis_size

    @property
    def key(self) -> str:
        """Identifies the axis in a checkpoint. It is the same in every run on this batch."""
        return str(self.dims[0])


@dataclass(frozen=True)
class Segments:
    """Says which index of the axis `rows` each item of the axis `flat` belongs to.

    The flat axis is divided into runs of neighbouring items. With plain offsets a row has one run.
    It has one per key in a key-major layout, and any number in an unsorted table.
    """

    flat: int
    rows: int
    bounds: Integers  # where each run starts, and where the last one ends
    run_rows: Integers  # the row of each run, or -1 if it names a row that does not exist
    dependent: DependentField  # the field that says so

    def run_of(self, item: int) -> int:
        return int(self.bounds.searchsorted(item, "right")) - 1

    def row_of(self, item: int) -> int:
        """Returns the row of an item, or -1 if it has none."""
        run = self.run_of(item)
        return int(self.run_rows[run]) if 0 <= run < len(self.run_rows) else -1

    def items_of(self, rows: Kept) -> Kept:
        """Returns the items of `rows`, and those that have no row and so never go with one."""
        chosen = np.isin(self.run_rows, indices_of(rows)) | (self.run_rows < 0)
        starts, stops = self.bounds[:-1][chosen], self.bounds[1:][chosen]
        return Kept.joining(zip(starts.tolist(), stops.tolist(), strict=True))


def segments_of(
    dependent: DependentField, values: Integers, own: tuple[int, Dim], target: tuple[int, Dim]
) -> Segments:
    """Reads a field of offsets, counts or row numbers.

    `own` is the axis number and the `Dim` that the field runs along, and `target` those that it
    describes.
    """
    if dependent.kind == "rows":
        starts = np.flatnonzero(np.diff(values, prepend=values[0] - 1))
        rows = values[starts]
        exists = (rows >= 0) & (rows < target[1].axis_size)
        bounds = np.append(starts, len(values))
        return Segments(own[0], target[0], bounds, np.where(exists, rows, -1), dependent)
    dim = own[1]
    if dependent.kind == "counts":
        bounds = np.cumsum([0, *values])
    elif dependent.kind == "ends":
        bounds = np.append(0, values)
    else:
        bounds = values if dim.extra else np.append(values, target[1].size)
    rows = np.arange(len(bounds) - 1) // dim.scale % dim.axis_size
    return Segments(target[0], own[0], bounds, rows, dependent)
