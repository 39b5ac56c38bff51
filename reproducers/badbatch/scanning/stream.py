"""Plans the batches of a scan for an iterable data set.

The stream is read in this process, so that its samples have an order and can be kept.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from badbatch.scanning import plans
from badbatch.scanning.ledger import Source, State
from badbatch.scanning.plans import Plan


@dataclass
class Stream:
    """One pass over the stream."""

    source: Source
    wanted: frozenset[int] | None
    held: dict[int, Any]  # samples by position, until they are cleared or convicted
    spare: list[Any] = field(default_factory=list)  # one sample that is not bad, for fillers
    _waiting: list[int] = field(default_factory=list)  # for their batch to fill
    _probed: set[int] = field(default_factory=set)

    def plans(self, samples: Iterable[Any]) -> Iterator[Plan]:
        """Yields each batch to run. Its samples are in `held` until the next one is asked for."""
        source, last = self.source, max(self.wanted) + 1 if self.wanted else None
        for position, sample in itertools.islice(enumerate(samples), last):
            self._take(position, sample)
            if source.is_counted and not source.left and self.spare:
                break
            if len(self._waiting) in (0, source.batch_size):
                yield from self._due()
        source.is_counted = True
        yield from self._due()

    def _take(self, position: int, sample: Any) -> None:
        states = self.source.states
        if position == len(states):
            is_wanted = self.wanted is None or position in self.wanted
            states.append(State.PENDING if is_wanted else State.OUTSIDE)
        if self.source.is_open(position):
            self.held[position] = sample
            if self.wanted is None and states[position] == State.PENDING:
                self._waiting.append(position)
        elif states[position] != State.BAD:
            self.spare = [sample]

    def _due(self) -> Iterator[Plan]:
        """Yields the waiting batch and a probe of each suspect, and lets go of what is settled."""
        source, size = self.source, self.source.batch_size
        if rows := self._waiting:
            self._waiting = []
            yield Plan((rows * size)[:size], rows)
        for position in list(self.held):
            is_due = self.wanted is not None or source.states[position] == State.SUSPECT
            if source.is_open(position) and is_due and position not in self._probed:
                self._probed.add(position)
                yield plans.copies(source, position)
            if not source.is_open(position):
                sample = self.held.pop(position)
                self.spare = [sample] if source.states[position] == State.PASSED else self.spare
