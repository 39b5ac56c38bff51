"""What a fix is proposed from, and what a proposal holds."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from badbatch.batch.array import Array
from badbatch.batch.remap import Remap
from badbatch.batch.tree import Node
from badbatch.bundle.record import Culprit
from badbatch.contract.report import Offenders
from badbatch.engine.diagnosis.claims import BadValues, Change, Claim
from badbatch.engine.diagnosis.facts import Facts
from badbatch.replay.outcome import TracedViolation

VOID = 255


@dataclass(frozen=True)
class Proposal:
    kind: str
    text: str
    changes: tuple[Change, ...] = ()  # one for each way that the text offers; none if untriable


@dataclass(frozen=True)
class Field:
    """The part of the whole batch whose own values the operator refuses."""

    leaf: Node  # the one that the cause names
    column: int | None  # set if only this index of its last dimension reaches the operator
    values: Array  # all of them, flat
    bad: Array  # the distinct ones that offend
    high: float  # the largest that the operator takes

    @property
    def used(self) -> Array:
        """Its values without those that a loss ignores."""
        is_marker = (self.values < 0) | ((self.values == VOID) & (self.high < VOID))
        return np.extract(np.isin(self.values, self.bad) | ~is_marker, self.values)

    @property
    def offending_share(self) -> float:
        return float(np.isin(self.used, self.bad).mean())

    def changed(self, low: float, high: float, to: float | None = None, add: int = 0) -> Change:
        return Change(remaps=(Remap(self.leaf.pattern, (low, high), to, add, self.column),))


@dataclass(frozen=True)
class Fault:
    """What the audit has established."""

    facts: Facts
    source: Claim | None
    offenders: Offenders | None
    repair: Change | None  # takes the source away
    culprit: Culprit | None = None  # as capture found it, if it is about this source

    @property
    def traced(self) -> TracedViolation | None:
        if isinstance(self.source, BadValues):
            return self.facts.violation_from(self.source.cells[0])
        return self.facts.traced

    @cached_property
    def field(self) -> Field | None:
        source, traced, layout = self.source, self.traced, self.facts.layout
        if not (isinstance(source, BadValues) and source.verbatim and traced and self.offenders):
            return None
        if traced.is_shifted or not self._offend(np.array(self.facts.value_at(source.cells[0]))):
            return None
        leaf = layout.nodes[source.cells[0][0]]
        columns = {at[-1] for _, at in self.offenders.cells if at}
        is_part = len(leaf.shape) > 1 and math.prod(traced.shape) <= math.prod(leaf.shape[:-1])
        column = columns.pop() if is_part and len(columns) == 1 else None
        paths = (each.path for each in layout.field_of(leaf))
        parts = (x if column is None else x[..., column] for x in map(self.facts.values, paths))
        values = np.concatenate([part.ravel() for part in parts])
        values = values.astype(np.int64) if values.dtype.kind in "iu" else values  # or sums wrap
        bad = np.unique(values[self._offend(values)])
        return Field(leaf, column, values, bad, traced.violation.valid[1])

    def _offend(self, values: Array) -> Array:
        """Marks those that lie among the offending ones, of which a trace lists only so many."""
        assert self.traced
        marks = np.zeros(values.shape, bool)
        for least, greatest in self.facts.offending_spans(self.traced.violation.valid):
            marks |= (values >= least) & (values <= greatest)
        return marks
