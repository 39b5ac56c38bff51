"""Measures failures that depend on chance: on a seed, or on something that no seed controls."""

import math
import time
from collections.abc import Iterator

from badbatch.batch.cut import Plan
from badbatch.engine.trials import Trials

LEAST_RATE = 0.05  # below this, a failure is too flaky to shrink
MISS = 0.001  # the accepted chance that a failing candidate passes all of its repeats
ATTEMPTS, ATTEMPT_SECONDS = 150, 10.0


def failure_rate(trials: Trials, plan: Plan, at_floor: bool) -> float:
    """Returns 1 if a few runs all fail, and otherwise the share of many runs that do.

    With `at_floor`, no axis can shrink further. A flaky failure has then hidden nothing from the
    search, and fewer runs will do.
    """
    once = trials.under(repeats=1)
    failed = [once.fails(plan) for _ in attempts(3, 10, 0.1 if at_floor else 1.0)]
    if not all(failed):
        failed += (once.fails(plan) for _ in attempts(10, ATTEMPTS, ATTEMPT_SECONDS))
    return sum(failed) / len(failed)


def repeats_for(rate: float) -> int:
    """Returns how many passes in a row show that a candidate does not fail."""
    # The rate is an estimate, and cuts tend to lower it.
    return 1 if rate == 1 else math.ceil(math.log(MISS) / math.log(1 - max(rate, LEAST_RATE) * 0.7))


def needs_its_seed(trials: Trials, plan: Plan) -> bool:
    """Returns whether `plan` stops failing under some other seed."""
    assert trials.target
    # A value that stands in the batch just as it offends is seldom reached by chance.
    in_batch = (traced := trials.target.traced) and (
        traced.verbatim or (traced.lookalikes and not traced.draw)
    )
    others = (2**31 - 1 - number for number in attempts(3, 3 if in_batch else 20, 5.0))
    return not all(trials.under(seed=seed).fails(plan) for seed in others)


def failing_seed(trials: Trials, plan: Plan, most: int, seconds: float) -> int | None:
    """Returns a seed under which `plan` fails, for a cut that changed which numbers are drawn."""
    seeds = attempts(1, most, seconds)
    return next((seed for seed in seeds if trials.under(seed=seed).fails(plan)), None)


def attempts(least: int, most: int, seconds: float) -> Iterator[int]:
    """Counts from 0: to `least` in any case, and on to `most` until `seconds` have passed."""
    end = time.monotonic() + seconds
    for number in range(most):
        if number >= least and time.monotonic() > end:
            return
        yield number
