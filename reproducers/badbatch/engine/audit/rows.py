"""Finds the rows that a failure needs, by running the whole batch without some of them."""

from collections.abc import Iterator, Sequence
from itertools import islice

from badbatch.engine.audit.whole import Whole

MAX_KEPT = 2  # one at fault, and one that a batch norm needs beside it
MAX_OTHERS = 4


def faulty_rows(whole: Whole) -> tuple[int, ...]:
    """Returns a few rows that each fail, and without which the failure is gone. Or else none."""
    shrunk, axis = whole.shrunk, whole.facts.layout.batch_axis
    if axis is None or shrunk.needs_seed or shrunk.rate < 1 or len(shrunk.best[axis]) > MAX_KEPT:
        return ()
    kept = [*shrunk.best[axis]]
    if not (rest := [row for row in whole.rows if row not in kept]):
        return ()
    if rest[3:] and all(whole.only([row]).after().is_there for row in (rest[0], rest[-1])):
        return ()  # most rows fail, which two short runs have shown
    most = min(MAX_OTHERS, len(rest) // 2)
    others = [*islice(_failing_among(whole, rest), most + 1)]
    if len(others) > most or not whole.without([*kept, *others]).after().is_gone:
        return ()
    if kept[1:]:
        kept = [row for row in kept if whole.without([row, *others]).after().is_gone]
    elif others and not whole.only(kept).after().is_there:
        kept = []  # only the cut has made that row fail
    return tuple(sorted([*kept, *others]))


def _failing_among(whole: Whole, rows: Sequence[int]) -> Iterator[int]:
    if not whole.only(rows).after().is_there:
        return
    if len(rows) == 1:
        yield rows[0]
        return
    yield from _failing_among(whole, rows[: len(rows) // 2])
    yield from _failing_among(whole, rows[len(rows) // 2 :])
