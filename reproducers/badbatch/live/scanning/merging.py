"""Makes one ledger of those of several ranks, each of which has checked its share."""

import functools
from collections.abc import Sequence

import numpy as np

from badbatch.live.scanning.ledger import Ledger, LoaderLoop

_MISSED = "Not every rank got to every loader, so the shares of some are left."


def merged(ledgers: Sequence[Ledger]) -> Ledger:
    """Adds the other ledgers to the first, and returns that."""
    reached = [{key for key, x in each.loops.items() if x in each.relevant()} for each in ledgers]
    whole = functools.reduce(_joined, ledgers)
    if any(each != reached[0] for each in reached):
        whole.gaps[_MISSED] = None
    return whole


def _joined(own: Ledger, other: Ledger) -> Ledger:
    for key, loop in other.loops.items():
        own.loops[key] = _joined_loops(own.loops[key], loop) if key in own.loops else loop
    for kind, drawn in other.drawn.items():
        own.drawn[kind] = _greatest(own.drawn.get(kind, drawn), drawn)
    for name in ("records", "strays", "batch_faults", "faults", "gaps", "notes"):
        setattr(own, name, getattr(other, name) | getattr(own, name))
    own.held |= other.held
    if other.round.error or other.round.refusal:
        own.round = other.round
    return own


def _joined_loops(own: LoaderLoop, other: LoaderLoop) -> LoaderLoop:
    own.states = _greatest(own.states, other.states)  # a later state says more
    own.convictions |= other.convictions
    own.suspects = {x: why for x, why in (own.suspects | other.suspects).items() if own.is_open(x)}
    own.short_size = min(own.short_size, other.short_size)
    own.is_counted &= other.is_counted
    own.is_used |= other.is_used
    own.limits.cleared += other.limits.cleared
    return own


def _greatest(one: bytearray, other: bytearray) -> bytearray:
    size = max(len(one), len(other))
    both = (np.frombuffer(each.ljust(size, b"\0"), np.uint8) for each in (one, other))
    return bytearray(np.maximum(*both))
