"""What real steps have shown of the batches that a loop takes. It is plain data, as the ledger is.

A batch within these limits passes a quick scan with no step. Any other gets a real one.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from badbatch.batch.array import Array

STEPS_TO_LEARN = 3
PASSES_TO_ALLOW = 2  # once may be luck: a row's last token is often no input
MAX_ALLOWED = 64
FEW_VALUES = 256

Dim = tuple[str, int]  # a field, and one of its dimensions
Columns = tuple[int, ...] | None  # of the last dimension; None for all


class Leaf(NamedTuple):
    field: str  # "batch['boxes'][*]"
    shape: tuple[int, ...]
    values: Array | None


@dataclass
class Range:
    """What one call takes of a field whose values reach it unchanged."""

    low: float
    high: float
    sizes: set[Dim]  # those that have always been `high` + 1, as a graph's count of nodes is
    varies: bool = False
    passed: Counter[float] = field(default_factory=Counter)  # values outside it, such as -100

    def see(self, high: float, sizes: set[Dim]) -> None:
        self.varies |= high != self.high
        self.sizes &= sizes

    def outside(self, values: Array, sizes: Mapping[Dim, int]) -> list[float]:
        low, high = self.low, self.high
        if self.sizes or self.varies:
            highs = [sizes.get(each, 0) - 1 for each in self.sizes]
            high = min(highs if self.varies else [high, *highs], default=-math.inf)
            low = -high - 1 if self.varies and low < 0 else low
        # For a batch of ids, this is several times quicker than `min` and `max`.
        if low <= values.item(values.argmin()) and values.item(values.argmax()) <= high:
            return []
        found: list[float] = np.unique(values[~((values >= low) & (values <= high))]).tolist()
        return found

    def __str__(self) -> str:
        if self.varies and not self.sizes:
            return "a range that differs from batch to batch, so each got a real step"
        name, dim = min(self.sizes, default=("", 0))
        text = f"{self.low:g} to {self.high:.10g}"
        text = f"less than the size of {name} along dimension {dim}" if self.varies else text
        allowed = sorted(x for x, count in self.passed.items() if count >= PASSES_TO_ALLOW)
        return text + "".join(f", or {each:g}" for each in allowed[:3])


@dataclass
class Passed:
    """The values of a field that real steps have passed. A gap among integers is not trusted."""

    low: float = math.inf
    high: float = -math.inf
    markers: set[int] = field(default_factory=set)  # all integers if they are few, or the negative
    are_few: bool = True

    def admit(self, values: Array) -> bool:
        if not (self.low <= np.nanmin(values) and np.nanmax(values) <= self.high):
            return False
        return values.dtype.kind == "f" or self.markers.issuperset(self._odd(values))

    def widen(self, values: Array) -> None:
        if (finite := values[np.isfinite(values)]).size:
            self.low = min(self.low, finite.min().item())
            self.high = max(self.high, finite.max().item())
        if values.dtype.kind != "f":
            self.markers.update(self._odd(values))
            self.are_few &= len(self.markers) <= FEW_VALUES

    def _odd(self, values: Array) -> list[int]:
        odd: list[int] = np.unique(values if self.are_few else values[values < 0]).tolist()
        return odd


@dataclass
class Limits:
    steps: int = 0  # that have passed while they were traced
    cleared: int = 0  # samples, with no step
    ranges: dict[tuple[str, Columns, str], Range] = field(default_factory=dict)  # with the call
    computed: dict[str, Passed] = field(default_factory=dict)  # the fields behind a computed index
    lengths: dict[Dim, tuple[int, int]] = field(default_factory=dict)  # that have passed
    not_finite: Counter[str] = field(default_factory=Counter)  # how often each field passed so
    fields: set[frozenset[str]] = field(default_factory=set)  # of each batch that has passed

    @property
    def is_learning(self) -> bool:
        return self.steps < STEPS_TO_LEARN

    def admit(self, leaves: Sequence[Leaf]) -> bool:
        if self.is_learning or frozenset(each.field for each in leaves) not in self.fields:
            return False
        if all(each.values is None for each in leaves):  # such as texts, which the step tokenizes
            return False
        for leaf in leaves:
            for dim, size in enumerate(leaf.shape):
                least, most = self.lengths.get((leaf.field, dim), (0, -1))
                if not least <= size <= most:
                    return False
            if leaf.values is not None and leaf.values.size and not self._admits(leaf):
                return False
        outside = self._outside(leaves)
        return all(each.passed[x] >= PASSES_TO_ALLOW for each, values in outside for x in values)

    def widen(self, leaves: Sequence[Leaf]) -> None:
        """Takes in a batch that has passed a real step."""
        self.fields.add(frozenset(each.field for each in leaves))
        for name, shape, values in leaves:
            for dim, size in enumerate(shape):
                least, most = self.lengths.get((name, dim), (size, size))
                self.lengths[name, dim] = min(least, size), max(most, size)
            if values is not None and name in self.computed:
                self.computed[name].widen(values)
        self.not_finite.update({x.field for x in leaves if not _is_finite(x.values)})
        for each, outside in self._outside(leaves):
            if len(each.passed) + len(outside) <= MAX_ALLOWED and (each.sizes or not each.varies):
                each.passed.update(outside)

    def described(self) -> Iterator[str]:
        """Yields each limit in words, for the result."""
        for (name, columns, call), each in self.ranges.items():
            part = "" if columns is None else f"[..., {', '.join(map(str, columns))}]"
            yield f"{name}{part}: {each}, for {call}"
        for name, passed in self.computed.items():
            yield f"{name}: {passed.low:.6g} to {passed.high:.6g}, as in steps that passed"
        for name in dict.fromkeys(name for name, dim in self.lengths if dim):
            sizes = (size for (own, dim), size in self.lengths.items() if own == name and dim)
            shape = " x ".join(str(a) if a == b else f"({a} to {b})" for a, b in sizes)
            yield f"{name}: rows of {shape}, as in steps that passed"
        but = [name for name, count in self.not_finite.items() if count >= PASSES_TO_ALLOW]
        yield "all values are finite" + (f", but for those of {', '.join(but)}" if but else "")

    def _admits(self, leaf: Leaf) -> bool:
        assert leaf.values is not None
        if self.not_finite[leaf.field] < PASSES_TO_ALLOW and not _is_finite(leaf.values):
            return False
        return leaf.field not in self.computed or self.computed[leaf.field].admit(leaf.values)

    def _outside(self, leaves: Sequence[Leaf]) -> Iterator[tuple[Range, list[float]]]:
        sizes = sizes_of(leaves) if any(each.sizes for each in self.ranges.values()) else {}
        for (name, columns, _), each in self.ranges.items():
            for own, _, values in leaves:
                if own == name and values is not None and values.size:
                    has_them = columns and max(columns) < values.shape[-1]
                    if outside := each.outside(values[..., columns] if has_them else values, sizes):
                        yield each, outside


def sizes_of(leaves: Sequence[Leaf]) -> dict[Dim, int]:
    return {(leaf.field, dim): size for leaf in leaves for dim, size in enumerate(leaf.shape)}


def _is_finite(values: Array | None) -> bool:
    return values is None or values.dtype.kind != "f" or bool(np.isfinite(values).all())
