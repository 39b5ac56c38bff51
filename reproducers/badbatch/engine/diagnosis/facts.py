"""What the runs of the whole batch and of the smallest one showed, for claims to be worded from."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from badbatch.batch.array import Array
from badbatch.batch.cut import Cell
from badbatch.batch.layout import Layout
from badbatch.contract.failure import Failure
from badbatch.hooks.sites import Site
from badbatch.output import wording
from badbatch.replay.outcome import NanOrigin, TracedViolation
from badbatch.search.search import Candidate

MAX_CELLS = 20_000  # of one leaf, that are listed or changed one by one


@dataclass(frozen=True)
class Facts:
    failure: Failure
    violations: tuple[TracedViolation, ...]  # of this failure, in the whole batch
    nan_origin: NanOrigin | None
    layout: Layout
    best: Candidate
    classes: Mapping[str, str]  # the class of each of the model's modules, by its path

    @property
    def traced(self) -> TracedViolation | None:
        """The first violation in the whole batch, or None for a failure that no rule covers."""
        return next(iter(self.violations), None)

    @cached_property
    def offending(self) -> frozenset[float]:
        """The distinct values that the operator refuses; of very many, the first and the last."""
        return frozenset(value for each in self.violations for value in each.values)

    def offending_spans(self, valid: tuple[float, float]) -> list[tuple[float, float]]:
        """Returns the least and the greatest offending value below `valid`, and those above it."""
        below = [value for value in self.offending if value < valid[0]]
        above = [value for value in self.offending if value > valid[1]]
        return [(min(side), max(side)) for side in (below, above) if side]

    @property
    def first_nan_origin(self) -> NanOrigin | None:
        """Where the infinity was made that the NaN came of, or else the NaN."""
        origin = self.nan_origin
        return origin.after if origin and origin.after and not origin.after.is_held else origin

    def values(self, path: str) -> Array:
        """Returns a leaf's values in the batch as the user gave it."""
        values = self.layout.nodes[path].numbers()
        return np.zeros(0) if values is None else values

    def value_at(self, cell: Cell) -> float:
        value: float = self.values(cell[0])[cell[1]].item()
        return value

    def kept_cells(self, path: str) -> list[Cell]:
        """Returns the cells of a leaf that the smallest batch keeps, or none if too many."""
        node, plan = self.layout.nodes[path], self.layout.plan(self.best)
        kept = [plan.along(node, dim) for dim in range(len(node.shape))]
        fits = math.prod(map(len, kept)) <= MAX_CELLS
        return [(path, at) for at in itertools.product(*kept)] if fits else []

    def violation_from(self, cell: Cell) -> TracedViolation | None:
        """Returns the whole batch's violation that this cell is traced to, or else its first."""
        leading_there = (x for x in self.violations if cell in x.cells or cell in x.lookalikes)
        return next(leading_there, self.traced)

    def layer(self, path: str) -> str:
        return wording.layer(path, self.classes)

    def call(self, op: str, site: Site) -> str:
        return wording.call(op, site, self.classes)
