"""Finds the input values that cause a failure, by changing them in the smallest batch.

A trace or an equal number only suggests a value. It is suspect once the step has been seen to pass
with another value in its place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from badbatch.batch.cell_text import cell_text
from badbatch.batch.cut import Cell, Plan
from badbatch.engine.diagnosis.claims import BadValues, ComputedFrom, Control, Edits
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.diagnosis.regions import blank_region
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.guards.violation import POSITIVE
from badbatch.replay.outcome import Outcome, TracedViolation
from badbatch.search.passes import halve
from badbatch.search.subsets import search_among

FEW_CELLS = 8  # in a leaf this small, each cell is changed by itself
MAX_LEAVES = 8
MAX_LOOKALIKES = 8


@dataclass(frozen=True)
class ValueSearch:
    facts: Facts
    shrunk: Shrunk
    trials: Trials
    base: Plan  # the batch that is changed: the smallest, or its rows uncut

    @property
    def traced(self) -> TracedViolation | None:
        """The violation in the smallest batch."""
        return self.shrunk.outcome.traced

    def refused_value(self) -> BadValues | None:
        """Finds a cell that reaches the operator as it is."""
        if not (traced := self.traced) or traced.violation.valid == POSITIVE:
            return None
        if traced.verbatim:  # the trace leads there, which is evidence enough
            violations = self.shrunk.target.violations_in(self.shrunk.outcome)
            cells = [cell for each in violations if each.verbatim for cell in each.cells]
            return BadValues(traced.cells[:1], self._with_valid(cells, traced), verbatim=True)
        for cell in traced.lookalikes[:MAX_LOOKALIKES]:
            further = _further_out(traced)
            outcome = self._run({cell: further})
            seen = self.shrunk.target.violations_in(outcome)
            if any(further in each.values for each in seen):  # the offending value follows it
                return BadValues((cell,), self._with_valid([cell], traced), verbatim=True)
            # Further out, an earlier call may refuse it first. A valid value can still tell.
            is_hidden = any(further in each.values for each in outcome.violations)
            if is_hidden and (control := self._with_valid([cell], traced)):
                return BadValues((cell,), control, verbatim=True)
        return None

    def non_finite_values(self) -> BadValues | None:
        """Finds a NaN or an infinity in the batch that the failure needs."""
        for cells in self._leaves():
            values = self.facts.values(cells[0][0])
            bad = [cell for cell in cells if not np.isfinite(values[cell[1]])]
            if bad and (edits := self._passing_edits(bad)):
                return self._claim([edits])
        return None

    def needed_values(self) -> BadValues | None:
        """Finds the few cells from which the failure is computed."""
        found = [edits for cells in self._leaves() for edits in self._needed_in(cells)]
        return self._claim(found) if found else None

    def feeding_leaves(self) -> ComputedFrom | None:
        """Finds the leaves that the offending value depends on, where no cell stands out."""
        if not (traced := self.traced):
            return None
        if traced.inputs:
            return ComputedFrom(tuple(sorted(traced.inputs)))
        # `.tolist()` and `.item()` end a trace. What passes through them is small, and integer.
        small = (cells for cells in self._leaves() if len(cells) <= FEW_CELLS)
        paths = tuple(cells[0][0] for cells in small if any(map(self._moves_value, cells)))
        return ComputedFrom(paths) if paths else None

    def _leaves(self) -> Iterator[list[Cell]]:
        """Yields the kept cells of each leaf that could have fed the failure."""
        origin, traced = self.shrunk.outcome.nan_origin, self.traced
        fed = (origin and origin.inputs) or (traced and traced.inputs)
        paths = [leaf.path for leaf in self.shrunk.numeric_leaves if not fed or leaf.path in fed]
        for path in paths[:MAX_LEAVES]:
            if cells := self.facts.kept_cells(path):
                yield cells

    def _needed_in(self, cells: list[Cell]) -> Iterator[Edits]:
        if len(cells) <= FEW_CELLS:
            yield from filter(None, (self._passing_edits([cell]) for cell in cells))
        elif (everything := self._passing_edits(cells)) and (few := self._fewest(everything)):
            is_blank = self.facts.nan_origin and blank_region(self.facts, list(few))
            rest = {cell: value for cell, value in everything.items() if cell not in few}
            # Where changing any part will do, as in a sum that is too large, none is to blame.
            if is_blank or (len(few) <= FEW_CELLS and not self._passes(rest)):
                yield few

    def _fewest(self, edits: Edits) -> Edits:
        """Halves a set of edits for as long as one half is enough for the step to pass."""
        items = [(cell, new) for cell, new in edits.items() if new != self.facts.value_at(cell)]
        search = search_among(items, lambda some: self._passes(dict(some)))
        halve(search, 0)
        return dict(items[at] for at in search.best[0])

    def _passing_edits(self, cells: Sequence[Cell]) -> Edits | None:
        """Returns ordinary values of the same leaf for `cells`, if the step passes with them."""
        tried: list[Edits] = [{cell: self.facts.value_at(cell) for cell in cells}]
        for edits in _ordinary_values(self.facts, self.base, cells):
            if edits not in tried and self._passes(edits):
                return edits
            tried.append(edits)
        return None

    def _moves_value(self, cell: Cell) -> bool:
        assert self.traced
        if not isinstance(value := self.facts.value_at(cell), int):
            return False
        seen = self.shrunk.target.violations_in(self._run({cell: value + 1}))
        return bool(seen) and seen[0].values != self.traced.values

    def _with_valid(self, cells: Sequence[Cell], traced: TracedViolation) -> Control | None:
        low, high = traced.violation.valid
        edits = dict.fromkeys(cells, high if traced.violation.value > high else low)
        text = f"the smallest batch passes once {self._named(edits)} is in range"
        return Control(self._plan(edits), text) if self._passes(edits) else None

    def _claim(self, repairs: Sequence[Edits]) -> BadValues:
        text = f"the smallest batch passes once {self._named(repairs[0])} is changed"
        control = Control(self._plan(repairs[0]), text) if self.base == self.shrunk.plan else None
        cells = tuple(cell for edits in repairs for cell in edits)
        return BadValues(cells, control, repairs=tuple(repairs))

    def _named(self, edits: Edits) -> str:
        first, *more = edits
        return f"each bad value of {first[0]}" if more else cell_text(self.facts.layout, first)

    def _plan(self, edits: Edits) -> Plan:
        return replace(self.base, edits=edits)

    def _passes(self, edits: Edits) -> bool:
        return bool(edits) and self.trials.passes(self._plan(edits))

    def _run(self, edits: Edits) -> Outcome:
        return self.trials.judge(self._plan(edits))[1]


def _further_out(traced: TracedViolation) -> float:
    """Returns a value beyond the offending one, that no value of this run has."""
    step = -1 if traced.violation.value < traced.violation.valid[0] else 1
    value = traced.violation.value + step
    while value in traced.values and value + step != value:
        value += step
    return value


def _ordinary_values(facts: Facts, plan: Plan, cells: Sequence[Cell]) -> Iterator[Edits]:
    """Yields values for `cells`: those of a row that was cut away, then a typical one for all."""
    path = cells[0][0]
    node, values = facts.layout.nodes[path], facts.values(path)
    for dim, size in enumerate(values.shape):
        kept = plan.along(node, dim)
        if (other := next((index for index in range(size) if index not in kept), None)) is not None:
            moved = {x: values[(*x[1][:dim], other, *x[1][dim + 1 :])].item() for x in cells}
            if np.isfinite(list(moved.values())).all():
                yield moved
            break
    # Distinct values count once each, or padding would be the typical one.
    distinct = np.unique(values[np.isfinite(values)])
    others = np.setdiff1d(distinct, [values[at] for _, at in cells])
    typical = others if others.size or distinct.size == 1 else distinct[distinct != 0]
    only = 0 if values[cells[0][1]] == 1 else 1  # for a leaf that holds one value throughout
    yield dict.fromkeys(cells, typical[typical.size // 2].item() if typical.size else only)
