"""The indices that remain of one axis."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

Span = tuple[int, int]


@dataclass(frozen=True)
class Kept:
    """Original indices in ascending order, as half-open spans, so a long axis costs no memory.

    An *index* counts along the original axis, and a *position* along what is kept of it.
    """

    spans: tuple[Span, ...] = ()

    @classmethod
    def joining(cls, spans: Iterable[Span]) -> "Kept":
        """Merges neighbours and drops empty spans, so that equal sets compare equal."""
        merged: list[Span] = []
        for start, stop in spans:
            if merged and merged[-1][1] == start:
                merged[-1] = (merged[-1][0], stop)
            elif start < stop:
                merged.append((start, stop))
        return cls(tuple(merged))

    @classmethod
    def first(cls, count: int) -> "Kept":
        return cls.joining([(0, count)])

    @classmethod
    def of(cls, indices: Iterable[int]) -> "Kept":
        return cls.joining((index, index + 1) for index in sorted(indices))

    @cached_property
    def _count(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return (index for span in self.spans for index in range(*span))

    def __contains__(self, index: int) -> bool:
        return any(start <= index < stop for start, stop in self.spans)

    def __getitem__(self, position: int) -> int:
        return self.between(position, position + 1).spans[0][0]

    def __and__(self, other: "Kept") -> "Kept":
        common, mine, theirs = [], 0, 0
        while mine < len(self.spans) and theirs < len(other.spans):
            (a, b), (c, d) = self.spans[mine], other.spans[theirs]
            if max(a, c) < min(b, d):
                common.append((max(a, c), min(b, d)))
            mine, theirs = mine + (b <= d), theirs + (d <= b)
        return Kept.joining(common)

    def rank(self, index: int) -> int:
        """Counts the kept indices below `index`: its position, if it is kept."""
        return sum(max(0, min(stop, index) - start) for start, stop in self.spans)

    def between(self, first: int, last: int) -> "Kept":
        """Returns the indices at positions `first` up to `last`."""
        spans, seen = [], 0
        for start, stop in self.spans:
            low, high = max(first - seen, 0), min(last - seen, stop - start)
            if low < high:
                spans.append((start + low, start + high))
            seen += stop - start
        return Kept.joining(spans)

    def without(self, first: int, last: int) -> "Kept":
        return Kept.joining(self.between(0, first).spans + self.between(last, len(self)).spans)

    def restored(self, count: int, size: int) -> "Kept":
        """Returns `count` indices: these, and the lowest dropped ones of an axis of `size`."""
        edges = [0, *(edge for span in self.spans for edge in span), size]
        dropped = Kept.joining(zip(edges[::2], edges[1::2], strict=True))
        return Kept.joining(sorted(self.spans + dropped.between(0, count - len(self)).spans))
