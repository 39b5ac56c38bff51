"""Decides which samples go into each batch of a scan.

A batch has the usual size, since a script may count on that. The rows that are not being checked
are samples that have passed, or else copies.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from badbatch.live.scanning.ledger import LoaderLoop, ScanBatch, State, Suspicion

MAX_COMPANIONS = 4096
STREAK = 2  # steps running that a suspect must fail alone, to be convicted
MAX_STRIKES = 8  # after which a sample that cannot be shown to be at fault is left unchecked
DRAWS = 8  # of a wanted sample, whose augmentation may break it only now and then


class Companions:
    """Samples that have passed. Each batch gets others, so that no two look alike."""

    def __init__(self, loop: LoaderLoop, among: Iterable[int] | None = None) -> None:
        passed = having(loop, State.PASSED) if among is None else among
        self._loop, self._healthy = loop, [*itertools.islice(passed, MAX_COMPANIONS)]
        self._next = itertools.cycle(self._healthy)

    def __bool__(self) -> bool:
        return bool(self._healthy)

    def filled(self, rows: Sequence[int], size: int = 0) -> list[int]:
        others = self._next if self._healthy else itertools.cycle(rows)
        missing = max(0, (size or self._loop.batch_size) - len(rows))
        return [*rows, *itertools.islice(others, missing)]

    def control(self, size: int = 0) -> ScanBatch:
        return ScanBatch(self.filled((), size), is_control=True)


def first_looks(loop: LoaderLoop, own_order: Iterable[Sequence[int]]) -> Iterator[ScanBatch]:
    """Yields batches for the samples that have not been tried yet."""
    is_planned, companions = bytearray(len(loop.states)), Companions(loop)

    def unplanned(positions: Iterable[int]) -> Iterator[int]:
        pending = int(State.PENDING)  # which is quicker to look up and to compare
        for position in positions:
            if not is_planned[position] and loop.states[position] == pending:
                is_planned[position] = True
                yield position

    if loop.has_own_sizes:
        for batch in own_order:
            if subjects := [*unplanned(batch)]:
                yield ScanBatch(companions.filled(subjects, len(batch)), subjects)
    everything = itertools.chain(*own_order, range(len(loop.states)))
    for batch in chunks(unplanned(everything), loop.batch_size):
        is_whole = len(batch) in (loop.batch_size, loop.short_size)
        yield ScanBatch(batch if is_whole else Companions(loop).filled(batch), batch)


def looks_at_asked(loop: LoaderLoop, as_copies: bool) -> Iterator[ScanBatch]:
    """Yields batches for the wanted samples: each as its own copies, or among its witnesses."""
    asked = [x for x in sorted(loop.asked or ()) if loop.states[x] == State.PENDING]
    if as_copies:
        yield from (ScanBatch([x] * loop.batch_size, [x], is_probe=True) for x in asked)
    pending = [x for x in loop.witnesses if loop.states[x] == State.PENDING]
    for batch in chunks(pending, loop.batch_size):
        yield ScanBatch(Companions(loop).filled(batch), batch)
    usable = (State.PENDING, State.PASSED)
    witnesses = Companions(loop, (x for x in loop.witnesses if loop.states[x] in usable))
    for draw, position in itertools.product(range(0 if as_copies else DRAWS), asked):
        if loop.states[position] in usable:
            rows = witnesses.filled([position])
            yield ScanBatch(rows, [*dict.fromkeys(rows)])
        if witnesses and (draw, position) == (0, asked[-1]):
            yield ScanBatch(witnesses.filled(()))  # shows whether the script has passed over those


@dataclass
class Probes:
    """Tells the suspects of one pass apart. `verdicts` says what its batches must show."""

    loop: LoaderLoop
    _tried: dict[int, Suspicion] = field(default_factory=dict)

    def plans(
        self, companions: Companions, at_hand: Container[int] | None = None
    ) -> list[ScanBatch]:
        """Returns batches for each suspicion that is new. Those that may end the script lead."""
        attempt = self.loop.attempt
        due = {
            position: why
            for position, why in self.loop.suspects.items()
            if self._tried.get(position) != why and (at_hand is None or position in at_hand)
            if why.strikes < MAX_STRIKES and (companions or not why.strikes)
        }
        self._tried |= due
        places = {x: why.failed_at for x, why in due.items() if why.failed_at is not None}
        awaited = {x: at for x, at in places.items() if attempt.is_clean and at >= attempt.steps}
        steps = max(awaited.values(), default=-1) + 1 - attempt.steps
        plans = [companions.control(due[next(iter(awaited))].size) for _ in range(steps)]
        others = sorted(
            (x for x in due if x not in awaited),
            key=lambda x: (x not in attempt.streak, not due[x].fault.is_fatal),
        )
        for why, group in itertools.groupby(others, key=due.__getitem__):
            for subjects in chunks(group, why.together):
                tries = max(0, STREAK - attempt.streak.count(subjects[0])) if why.strikes else 1
                rows = (companions.filled(subjects, why.size) for _ in range(tries))
                plans += [ScanBatch(each, subjects, is_probe=True) for each in rows]
                plans += [companions.control(why.size)] if why.strikes else []
        return plans


def length(loop: LoaderLoop) -> int:
    """Returns how many batches a pass needs to finish the loop, if no new fault turns up."""
    pending = loop.states.count(State.PENDING)
    looks = -(-pending // loop.batch_size)
    if loop.asked is not None:
        looks += DRAWS * loop.left
    return loop.lead + len(Probes(loop).plans(Companions(loop))) + looks + 2


def chunks(items: Iterable[int], size: int) -> Iterator[Sequence[int]]:
    remaining = iter(items)
    return iter(lambda: [*itertools.islice(remaining, size)], [])


def having(loop: LoaderLoop, state: State) -> Iterator[int]:
    position = -1
    while (position := loop.states.find(state, position + 1)) >= 0:
        yield position
