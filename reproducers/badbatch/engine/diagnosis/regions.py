"""Words a set of cells as the slice of a tensor that holds one value, such as a masked row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from badbatch.batch.cut import Cell
from badbatch.engine.diagnosis.facts import MAX_CELLS, Facts
from badbatch.guards.table import IGNORED
from badbatch.output.wording import value_text


@dataclass(frozen=True)
class Region:
    """A slice of one leaf of the whole batch, all of whose values are `value`."""

    path: str
    index: tuple[int | slice, ...]
    value: float

    def __str__(self) -> str:
        shown = ", ".join(":" if isinstance(each, slice) else str(each) for each in self.index)
        return f"{self.path}[{shown}] is all {value_text(self.value)}"

    def cells(self, facts: Facts) -> list[Cell]:
        sizes = zip(self.index, facts.values(self.path).shape, strict=True)
        places = product(*(range(size) if isinstance(x, slice) else [x] for x, size in sizes))
        return [(self.path, at) for at in islice(places, MAX_CELLS)]


def box_text(cells: Sequence[Cell]) -> str | None:
    """Returns "targets[5, 70:73, 41:44]", if the cells are exactly such a slice."""
    if len({path for path, _ in cells}) > 1:
        return None
    spans = [(min(each), max(each) + 1) for each in zip(*(at for _, at in cells), strict=True)]
    shown = ", ".join(
        str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in spans
    )
    is_full = math.prod(stop - start for start, stop in spans) == len(cells)
    return f"{cells[0][0]}[{shown}]" if is_full else None


def blank_region(facts: Facts, cells: Sequence[Cell]) -> Region | None:
    """Returns the slice around `cells`, if it is all 0, NaN, masked or ignored.

    The smallest batch keeps one element of a row that is wholly masked. The user needs the row.
    """
    (path, first), value = cells[0], facts.value_at(cells[0])
    if value not in (0, IGNORED) and np.isfinite(value) and value is not True:  # True may mask
        return None
    values = facts.values(path)
    same = np.isnan(values) if value != value else values == value
    index: list[int | slice] = list(first)
    for dim in reversed(range(values.ndim)):
        wider = (*index[:dim], slice(None), *index[dim + 1 :])
        if values.shape[dim] > 1 and same[wider].all():
            index[dim] = slice(None)
    covers = all(
        cell_path == path
        and all(x == slice(None) or x == i for x, i in zip(index, at, strict=True))
        for cell_path, at in cells
    )
    return Region(path, tuple(index), value) if covers and slice(None) in index else None
