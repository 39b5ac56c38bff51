"""Failures that depend on chance: on a seed, or on something that no seed controls."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from badbatch.axes.cut import Plan
from badbatch.engine.target import Target
from badbatch.engine.trials import Trials
from badbatch.replay.outcome import Outcome
from badbatch.search.search import Verdict

LEAST_RATE = 0.05  # below this, a failure is too flaky to shrink
MISS = 0.001  # the accepted chance that a failing candidate passes all of its repeats
ATTEMPTS, ATTEMPT_SECONDS = 150, 10.0
_NOT_FINITE = re.compile(r"\b(nans?|infs?|infinit\w+|finite|constraint)\b", re.IGNORECASE)


def reproduce(trials: Trials) -> Target | None:
    """Replays the whole batch until it fails, and keeps the conditions under which it did."""
    first = outcome = trials.run(Plan())
    usual = trials.conditions
    for attempt in () if first.failures else _attempts(2, ATTEMPTS, ATTEMPT_SECONDS):
        # The guard waits for the device at each check, which can hide a race.
        seed = attempt + 1 if first.draws and attempt else usual.seed
        trials.conditions = replace(usual, seed=seed, guard=usual.guard and attempt % 8 != 0)
        if (outcome := trials.run(Plan())).failures:
            break
    if not outcome.failures:
        return None
    if usual.guard and not trials.conditions.guard:
        for _ in _attempts(1, ATTEMPTS // 4, ATTEMPT_SECONDS / 2):
            if (guarded := trials.run(Plan(), guard=True)).failures:
                outcome, trials.conditions = guarded, replace(trials.conditions, guard=True)
                break
    if trials.conditions.guard and _may_be_nan(outcome):
        for _ in _attempts(1, ATTEMPTS, ATTEMPT_SECONDS):
            if (traced := trials.run(Plan(), trace_nan=True)).failures:
                outcome, trials.conditions = traced, replace(trials.conditions, trace_nan=True)
                break
    return Target(outcome)


def failure_rate(trials: Trials, plan: Plan, at_floor: bool) -> float:
    """1 if a few runs all fail. Otherwise measured over many.

    If no axis can shrink further, a flaky failure has hidden nothing, and fewer runs will do.
    """
    assert trials.bug
    bug, seen = trials.bug, []

    def sample(least: int, most: int, seconds: float) -> None:
        for _ in _attempts(least, most, seconds):
            seen.append(bug.verdict(trials.run(plan)) is Verdict.FAILS)

    sample(3, 10, 0.1 if at_floor else 1.0)
    if not all(seen):
        sample(10, ATTEMPTS, ATTEMPT_SECONDS)
    return sum(seen) / len(seen)


def repeats_for(rate: float) -> int:
    # The rate is an estimate, and cuts tend to lower it.
    return 1 if rate == 1 else math.ceil(math.log(MISS) / math.log(1 - max(rate, LEAST_RATE) * 0.7))


def needs_its_seed(trials: Trials, plan: Plan) -> bool:
    assert trials.bug
    # A value that stands in the batch as it offends is seldom reached by chance.
    in_batch = trials.bug.traced and trials.bug.traced.verbatim
    others = (2**31 - 1 - attempt for attempt in _attempts(3, 3 if in_batch else 20, 5.0))
    return any(trials.judge(plan, seed=seed)[0] is not Verdict.FAILS for seed in others)


def failing_seed(trials: Trials, plan: Plan, most: int, seconds: float) -> int | None:
    """A seed under which `plan` fails, for a cut that changed which numbers are drawn."""
    seeds = _attempts(1, most, seconds)
    return next((s for s in seeds if trials.judge(plan, seed=s)[0] is Verdict.FAILS), None)


def _may_be_nan(outcome: Outcome) -> bool:
    if not outcome.violations:
        return bool(_NOT_FINITE.search(outcome.failures[0].message))
    # Cast to an index, NaN becomes the least or the greatest integer.
    return not abs(outcome.violations[0].violation.value) < 2**31 - 1


def _attempts(least: int, most: int, seconds: float) -> Iterator[int]:
    end = time.monotonic() + seconds
    for attempt in range(most):
        if attempt >= least and time.monotonic() > end:
            return
        yield attempt
