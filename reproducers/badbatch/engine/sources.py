"""Suggests where a failure comes from: a value, a weight, a counter, a size or a random draw."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, islice

from badbatch.batch.cut import Plan
from badbatch.batch.lengths import real_lengths
from badbatch.contract.failure import Kind
from badbatch.engine.bad_values import ValueSearch
from badbatch.engine.control import shorter
from badbatch.engine.diagnosis.claims import (
    BadWeight,
    Claim,
    Control,
    Counter,
    ProductOfSizes,
    RandomDraw,
    Shifted,
    TooFewFrames,
    TooLong,
)
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.engine.unusual_size import unusual_size
from badbatch.replay.outcome import TracedViolation
from badbatch.replay.patches import FiniteWeights, SetCounter
from badbatch.replay.requests import ListCounters
from badbatch.search.kept import Kept

log = logging.getLogger(__name__)

MAX_FACTORS = 3
MAX_COUNTERS = 4


def suggestions(facts: Facts, shrunk: Shrunk, trials: Trials) -> Iterator[Claim]:
    """Yields the claims that the smallest batch bears out, the most specific first."""
    seen = []
    for attempt in _attempts(facts, shrunk, trials):
        if (claim := attempt()) and claim not in seen:
            log.debug("the smallest batch suggests %s", type(claim).__name__)
            seen.append(claim)
            yield claim


def _attempts(facts: Facts, shrunk: Shrunk, trials: Trials) -> Iterator[Callable[[], Claim | None]]:
    values, traced = ValueSearch(facts, shrunk, trials, shrunk.plan), facts.traced
    too_long = functools.cache(lambda: _too_long(facts, shrunk, trials))
    unusual = functools.partial(unusual_size, facts.layout, shrunk.best)
    if traced and traced.violation.kind.is_limit:
        yield lambda: _product_of_sizes(facts, shrunk, trials)
        return
    if facts.failure.kind in (Kind.OUT_OF_MEMORY, Kind.HANG):
        yield from (unusual, too_long)
        return
    yield lambda: _shifted(shrunk)
    yield values.refused_value
    yield lambda: _bad_weight(shrunk, trials)
    yield values.non_finite_values
    yield lambda: _too_few_frames(facts)
    yield lambda: _random_draw(shrunk)
    yield lambda: _counter(shrunk, trials)
    # Where positions are counted from the ids, padding in place of any one token passes too.
    if traced and _counts_up(traced):
        yield too_long
    if not _is_everywhere(facts):
        yield values.needed_values
    yield from (too_long, unusual)
    if traced and not _is_everywhere(facts) and _has_other_limit(traced, shrunk):
        yield replace(values, base=_whole_rows(shrunk)).needed_values
    yield values.feeding_leaves


def _has_other_limit(whole: TracedViolation, shrunk: Shrunk) -> bool:
    """Returns whether the cut has moved the limit, so that even an ordinary value may fail."""
    return any(x.violation.valid != whole.violation.valid for x in shrunk.outcome.violations[:1])


def _whole_rows(shrunk: Shrunk) -> Plan:
    layout, axis = shrunk.layout, shrunk.layout.batch_axis
    return layout.plan(layout.whole({} if axis is None else {axis: shrunk.best[axis]}))


def _shifted(shrunk: Shrunk) -> Shifted | None:
    traced = shrunk.outcome.traced
    if traced and traced.is_shifted and traced.cells and not traced.verbatim:
        return Shifted(traced.cells[0])
    return None


def _too_few_frames(facts: Facts) -> TooFewFrames | None:
    origin = facts.first_nan_origin
    return TooFewFrames(origin.misalignment) if origin and origin.misalignment else None


def _counter(shrunk: Shrunk, trials: Trials) -> Counter | None:
    """A counter is suspect if the numbers in the failure change with it."""
    if shrunk.outcome.nan_origin or shrunk.outcome.needs_restart:
        return None
    # A step that raises may not get as far as moving it.
    plan = shrunk.layout.plan(shrunk.passing[0]) if shrunk.passing else shrunk.plan
    counters = trials.run(plan, question=ListCounters()).counters
    for name, value in islice((each for each in counters.items() if each[1]), MAX_COUNTERS):
        moved = trials.run(shrunk.plan, patches=(SetCounter(name, value + 1),)).failures[:1]
        is_same_failure = moved == [shrunk.target.failure]
        if is_same_failure and moved[0].message != shrunk.outcome.failures[0].message:
            return Counter(name, value)
    return None


def _counts_up(traced: TracedViolation) -> bool:
    """Returns whether the offending indices are all those from the limit on, as positions are."""
    first = traced.violation.valid[1] + 1
    listed = traced.values[:-1] or traced.values  # the last one may stand for many
    return bool(listed) and listed == tuple(first + n for n in range(len(listed)))


def _is_everywhere(facts: Facts) -> bool:
    """Returns whether most values offend. The few that the cut kept are then no more to blame."""
    traced = facts.traced
    if traced is None or traced.nan_origin or traced.cells:
        return False
    return traced.violation.count > max(math.prod(traced.shape) / 2, 4)


def _bad_weight(shrunk: Shrunk, trials: Trials) -> BadWeight | None:
    origin = shrunk.outcome.nan_origin
    origin = origin.after if origin and origin.after and not origin.weight else origin
    if not (origin and origin.weight):
        return None
    patches = (FiniteWeights(origin.weight),)
    if not trials.passes(shrunk.plan, patches=patches):
        return None
    control = Control(shrunk.plan, "the smallest batch passes once the weights are finite", patches)
    return BadWeight(origin.weight, origin.what, control)


def _random_draw(shrunk: Shrunk) -> RandomDraw | None:
    traced = shrunk.outcome.traced
    # With dropout, all that follows it is random. Values of the batch are the better answer there.
    if traced and traced.draw and not traced.inputs and shrunk.needs_seed:
        return RandomDraw(traced.draw)
    return None


def _too_long(facts: Facts, shrunk: Shrunk, trials: Trials) -> TooLong | None:
    """A length is the cause if one less passes, and the limit is the same at every length."""
    whole, cut = facts.traced, shrunk.outcome.traced
    if facts.nan_origin or shrunk.needs_seed or facts.failure.kind == Kind.HANG:
        return None
    if whole and not (cut and whole.values and whole.violation.valid == cut.violation.valid):
        return None
    if not (found := shorter(shrunk, trials)) or found[1] != len(shrunk.best[found[0]]) - 1:
        return None
    (axis, length, control), layout = found, facts.layout
    lengths = real_lengths(layout, axis)
    if not (cut and (lengths or not cut.inputs)) and not _is_limit(shrunk, trials, axis, length):
        return None
    return TooLong(axis, length, control)


def _is_limit(shrunk: Shrunk, trials: Trials, axis: int, length: int) -> bool:
    """Returns whether copies of any one index pass up to `length`, and fail at the next lengths.

    That rules out values that add up, two that clash, and a length that has to be a multiple.
    """
    if length < 2 or not shrunk.layout.can_repeat(axis):
        return False

    def copies(index: int, count: int) -> Plan:
        return shrunk.plan_with(axis, Kept.of([index] * count))

    first, last = shrunk.best[axis][0], shrunk.best[axis][length]
    failing = (copies(first, length + 1), copies(last, length + 2), copies(first, length + 3))
    # Not `trials.fails`, which refuses a batch where a healthy value has come to offend.
    fail = all(shrunk.target.failure in trials.run(plan).failures[:1] for plan in failing)
    return fail and trials.passes(copies(last, length))


def _product_of_sizes(facts: Facts, shrunk: Shrunk, trials: Trials) -> ProductOfSizes | None:
    """Explains a size as a product, if that also predicts it for a slightly longer batch."""
    assert facts.traced
    size, axes = int(facts.traced.violation.value), facts.layout.axes
    for count in range(MAX_FACTORS, 0, -1) if size else ():
        for chosen in combinations(range(len(axes)), count):
            factor, rest = divmod(size, math.prod(axes[n].size for n in chosen))
            if rest or (count, factor) == (1, 1):
                continue
            # An index is repeated, so that an axis which the search left whole can grow too.
            longer = [
                Kept.of([*x, x[0]]) if n in chosen and x else x for n, x in enumerate(shrunk.best)
            ]
            seen = shrunk.target.violations_in(trials.run(facts.layout.plan(tuple(longer))))
            predicted = factor * math.prod(len(longer[n]) for n in chosen)
            if seen and seen[0].violation.value == predicted:
                return ProductOfSizes(chosen, factor)
    return None
