"""Finds the wanted samples in a data set: by their index, or by their mark where they have one."""

import heapq
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from badbatch.live.samples.identifiers import in_base
from badbatch.live.samples.marks import Mark, mark_of
from badbatch.live.scanning.ledger import Ledger, LoaderLoop, State

SEARCH_SECONDS = 20.0  # in each data set. What is not found by then is left to a whole scan
MAX_SEARCHED = 200_000
NEIGHBOURS = 64  # that are looked at after a match of keys, which may be made from the position


def select(order: list[Sequence[int]], dataset: Any, loop: LoaderLoop, ledger: Ledger) -> None:
    """Marks the wanted samples as pending, and chooses their witnesses."""
    assert ledger.wanted is not None
    indices = {position: in_base(dataset, position)[1] for position in itertools.chain(*order)}
    asked = {position for position, x in indices.items() if ledger.wanted.get(x) == ""}
    deadline = time.monotonic() + SEARCH_SECONDS
    for index, text in ledger.wanted.items():
        if text:
            most = NEIGHBOURS if index in ledger.recognised else MAX_SEARCHED
            nearest = heapq.nsmallest(most, indices, key=lambda x: abs(indices[x] - index))
            found = _search(Mark.parse(text), _marks(dataset, nearest, deadline))
            asked.update(found)
            ledger.recognised.update([index] if found else [])
    loop.states = bytearray(len(dataset))
    for position in asked:
        loop.states[position] = State.PENDING
    others = (position for position in indices if position not in asked)
    loop.witnesses = [*itertools.islice(others, 2 * loop.batch_size)]
    loop.asked, loop.is_counted, loop.short_size = asked, True, 0
    if not ledger.goes_by_index:
        loop.call_witnesses()


def in_stream(position: int, sample: Any, ledger: Ledger) -> bool:
    """Returns whether a stream's sample is wanted. A marked one is known by its content."""
    assert ledger.wanted is not None
    if ledger.goes_by_index:
        return position in ledger.wanted
    content = mark_of(sample).content
    found = {
        x for x, text in ledger.wanted.items() if content and Mark.parse(text).content == content
    }
    ledger.recognised |= found
    return bool(found)


def _search(sought: Mark, marks: Iterator[tuple[int, Mark]]) -> list[int]:
    """Returns the position with the same content, or else the only one with the same keys."""
    by_keys: list[int] = []
    since_match = 0
    for position, mark in marks:
        if sought.content and mark.content == sought.content:
            return [*by_keys, position]
        by_keys += [position] if sought.keys and mark.keys == sought.keys else []
        if (since_match := since_match + bool(by_keys)) > NEIGHBOURS:
            break
    return by_keys if len(by_keys) == 1 else []


def _marks(dataset: Any, positions: list[int], deadline: float) -> Iterator[tuple[int, Mark]]:
    for position in itertools.takewhile(lambda _: time.monotonic() < deadline, positions):
        try:
            mark = mark_of(dataset[position], *in_base(dataset, position))
        except Exception:  # it cannot be loaded, which a whole scan will say if that matters
            continue
        yield position, mark
