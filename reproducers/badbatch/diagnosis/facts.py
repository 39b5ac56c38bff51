"""What a diagnosis is made from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from badbatch.axes.cut import Cell, Plan
from badbatch.axes.layout import Layout
from badbatch.axes.tree import Node
from badbatch.failure import Failure
from badbatch.guards.violation import number
from badbatch.replay.outcome import NanOrigin, TracedViolation


@dataclass(frozen=True)
class Facts:
    failure: Failure
    violations: tuple[TracedViolation, ...]  # of this failure, in the whole batch
    smallest: TracedViolation | None  # and in the result
    nan_origin: NanOrigin | None
    layout: Layout
    plan: Plan
    matter: tuple[str, ...] = ()  # leaves that cannot be replaced by zeros
    shorter_passes: bool = False  # the nearest passing input is a shorter one

    @property
    def traced(self) -> TracedViolation | None:
        return next(iter(self.violations), None)

    @cached_property
    def cell(self) -> Cell | None:
        """Where the offending value that the result keeps stands in the batch as uploaded."""
        kept = self.smallest or self.traced
        return kept.cells[0] if kept and kept.verbatim else None

    def values(self, path: str) -> np.ndarray[Any, Any]:
        values = self.layout.nodes[path].numbers()
        return np.zeros(0) if values is None else values

    def value_at(self, cell: Cell) -> float:
        value: float = self.values(cell[0])[cell[1]].item()
        return value

    def kept_leaves(self) -> Iterator[Node]:
        leaves = self.layout.root.leaves()
        return (leaf for leaf in leaves if self.layout.is_alive(leaf.path, self.plan))

    @cached_property
    def blank_slice(self) -> str | None:
        """A part of a leaf that fed the NaN and is all zeros, where the rest of it is not."""
        for leaf in self.kept_leaves() if self.nan_origin else ():
            values, kept = (
                self.values(leaf.path),
                [self.plan.along(leaf, d) for d in range(len(leaf.shape))],
            )
            if not (
                self.nan_origin
                and leaf.path in self.nan_origin.inputs
                and values.any()
                and all(kept)
            ):
                continue
            at: list[Any] = [each[0] if len(each) == 1 else list(each) for each in kept]
            if values[np.ix_(*map(list, kept))].any():
                continue
            for dim in reversed(range(len(at))):
                wider = [*at[:dim], list(range(values.shape[dim])), *at[dim + 1 :]]
                if not values[np.ix_(*map(np.atleast_1d, wider))].any():
                    at = wider
            shown = ", ".join(map(_index_text, at, values.shape))
            word = "False" if values.dtype == bool else number(0)
            return f"{leaf.path}[{shown}] is {'all ' if ':' in shown else ''}{word}"
        return None


def cell_text(cell: Cell) -> str:
    return cell[0] + (str(list(cell[1])) if cell[1] else "")


def _index_text(index: int | list[int], size: int) -> str:
    if isinstance(index, int):
        return str(index)
    return ":" if len(index) == size else f"{index[0]}:{index[-1] + 1}"
