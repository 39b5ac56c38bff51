"""Plans the batches of a scan for an iterable data set.

The stream is read in this process, so that its samples have an order and can be kept.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from badbatch.live.scanning import plans, wanted
from badbatch.live.scanning.ledger import OPEN, Ledger, LoaderLoop, ScanBatch, State
from badbatch.live.scanning.plans import Companions, Probes

SEARCHED_BEYOND = 10_000  # samples, past twice the index at which a marked one was


class Stream:
    """Plans one pass over the stream, and holds the samples that it may need again."""

    def __init__(self, loop: LoaderLoop, ledger: Ledger, keeps_last: bool) -> None:
        self.held: dict[int, Any] = {}  # by position: the open samples, and some companions
        self._loop, self._ledger, self._keeps_last = loop, ledger, keeps_last
        self._waiting: list[int] = []  # for their batch to fill
        self._probes = Probes(loop)
        if ledger.wanted is not None and loop.asked is None:
            loop.asked = set()

    def plans(self, samples: Iterable[Any]) -> Iterator[ScanBatch]:
        """Yields each batch to run. Its samples are in `held` until the next one is asked for."""
        loop = self._loop
        for position, sample in enumerate(samples):
            self._take(position, sample)
            if len(self._waiting) == loop.batch_size or position % loop.batch_size == 0:
                yield from self._due(is_last=False)
            if self._has_all(position):
                break
        if self._keeps_last and not loop.is_counted and loop.asked is None:
            loop.short_size = len(loop.states) % loop.batch_size
        loop.is_counted = True
        yield from self._due(is_last=True)

    def companions(self) -> Companions:
        states = self._loop.states
        return Companions(self._loop, (x for x in self.held if states[x] == State.PASSED))

    def _has_all(self, position: int) -> bool:
        loop, sought = self._loop, self._ledger.wanted
        if position + 1 < 2 * loop.batch_size:  # as companions
            return False
        if loop.is_counted:
            is_open = (loop.states.find(x, position + 1) >= 0 for x in OPEN)
            return position % loop.batch_size == 0 and not any(is_open)
        if sought is None:
            return False
        if self._ledger.goes_by_index:
            return position >= max(sought, default=0)
        is_found = self._ledger.recognised >= sought.keys()
        return is_found or position > 2 * max(sought) + SEARCHED_BEYOND

    def _take(self, position: int, sample: Any) -> None:
        loop = self._loop
        if position == len(loop.states):
            is_mine = self._ledger.is_mine(position, position, loop)
            loop.states.append(State.PENDING if is_mine else State.OUTSIDE)
            if loop.asked is not None:
                self._select(position, sample, loop.asked)
        if loop.states[position] != State.OUTSIDE or position in loop.witnesses:
            self.held[position] = sample
        if loop.states[position] == State.PENDING and loop.asked is None:
            self._waiting.append(position)

    def _select(self, position: int, sample: Any, asked: set[int]) -> None:
        loop = self._loop
        if wanted.in_stream(position, sample, self._ledger):
            asked.add(position)
            return
        loop.states[position] = State.OUTSIDE
        if len(loop.witnesses) < 2 * loop.batch_size:
            loop.witnesses.append(position)
            if not self._ledger.goes_by_index:
                loop.call_witnesses()

    def _due(self, is_last: bool) -> Iterator[ScanBatch]:
        """Yields the waiting batch and the probes, and lets go of what is settled."""
        loop = self._loop
        for _ in range(loop.lead - loop.attempt.handed if self.held else 0):
            yield ScanBatch(self.companions().filled([*itertools.islice(self.held, 1)]))
        if (rows := self._waiting) and (is_last or len(rows) == loop.batch_size):
            self._waiting = []
            is_short = len(rows) == loop.short_size
            yield ScanBatch(rows if is_short else self.companions().filled(rows), rows)
        if is_last and loop.asked is not None:
            looks = plans.looks_at_asked(loop, self._ledger.goes_by_index)
            yield from (each for each in looks if self.held.keys() >= {*each.rows})
        while probes := self._probes.plans(self.companions(), self.held):
            yield from probes
        settled = [x for x in self.held if not (loop.is_open(x) or x in loop.witnesses)]
        passed = [x for x in settled if loop.states[x] == State.PASSED]
        for position in {*settled} - {*passed[-2 * loop.batch_size :]}:
            del self.held[position]
