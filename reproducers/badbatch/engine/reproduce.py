"""Stage 2: replays the whole batch until it fails, and keeps the conditions under which it did."""

import contextlib
import logging
import re
from dataclasses import dataclass

from badbatch.batch.cut import Plan
from badbatch.bundle.bundle import Bundle
from badbatch.contract.errors import BadbatchError
from badbatch.contract.failure import Failure, Kind
from badbatch.cuda import error_texts
from badbatch.engine.flakiness import ATTEMPT_SECONDS, ATTEMPTS, attempts
from badbatch.engine.setup_errors import setup_error
from badbatch.engine.target import Target
from badbatch.engine.trials import Trials
from badbatch.replay.outcome import Outcome
from badbatch.replay.requests import Conditions, TellEarly
from badbatch.search.search import Stopped

log = logging.getLogger(__name__)

UNGUARDED_EVERY = 8  # attempts: the guard waits for the device at each check, which can hide a race
FAILURES_IN_A_ROW = 3
_NOT_FINITE = re.compile(r"\b(nans?|infs?|infinit\w+|finite|constraint)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Reproduction:
    target: Target
    conditions: Conditions
    also_passed: bool  # some runs of the whole batch did, so the failure may be flaky


@dataclass(frozen=True)
class NotReproduced:
    runs: int
    own_error: Failure | None = None  # the step ends in it, but only under badbatch's checks


@dataclass(frozen=True)
class BrokenSetup:
    error: BadbatchError


@dataclass(frozen=True)
class MixesDevices:
    """The step fails only because we put it on the GPU."""

    line: str | None


@dataclass(frozen=True)
class _Attempt:
    trials: Trials
    outcome: Outcome
    passes: int  # runs before it


def reproduce(
    bundle: Bundle, trials: Trials
) -> Reproduction | NotReproduced | BrokenSetup | MixesDevices:
    found = _until_it_fails(trials)
    if not trials.replays.on_cpu:
        found = _with_overruns_shown(found)
    if not found.outcome.failures:
        return NotReproduced(found.passes + 1)
    if trials.conditions.guard and not found.trials.conditions.guard:
        found = _again(found, ATTEMPTS // 4, ATTEMPT_SECONDS / 2, guard=True)
    if found.trials.conditions.guard and _may_be_nan(found.outcome):
        found = _again(found, ATTEMPTS, ATTEMPT_SECONDS, trace_nan=True)
    if found.trials.conditions.guard and _may_be_of_checks(found.outcome):
        checked = _without_checks(found)
        if isinstance(checked, NotReproduced):
            return checked
        found = checked
    outcome, raised = found.outcome, found.outcome.raised
    if raised and not trials.replays.on_cpu and error_texts.mixes_devices(raised.failure.message):
        return MixesDevices(raised.failure.line)
    if error := setup_error(bundle, outcome):
        return BrokenSetup(error)
    log.debug("the whole batch fails with %s", outcome.failures[0].place)
    return Reproduction(Target.of(outcome), found.trials.conditions, found.passes > 0)


def _until_it_fails(trials: Trials) -> _Attempt:
    """Tries other seeds if the step draws random numbers, and now and then no guard."""
    first = latest = _Attempt(trials, trials.run(Plan(), question=TellEarly()), 0)
    for number in () if first.outcome.failures else attempts(2, ATTEMPTS, ATTEMPT_SECONDS):
        seed = number + 1 if first.outcome.draws and number else trials.conditions.seed
        guard = trials.conditions.guard and number % UNGUARDED_EVERY != 0
        varied = trials.under(seed=seed, guard=guard)
        latest = _Attempt(varied, varied.run(Plan()), number + 1)
        if latest.outcome.failures:
            break
    return latest


def _with_overruns_shown(found: _Attempt) -> _Attempt:
    """Retries without the caching allocator, which hides an overrun or not as the batch is cut."""
    first = next(iter(found.outcome.failures), None)
    if first and first.kind != Kind.ILLEGAL_MEMORY_ACCESS:
        return found
    ways = [found.trials.under(uncached=True)]
    if not first and found.outcome.launched_triton:
        ways.append(found.trials.under(interprets=True))
    for trials in ways:
        outcome = trials.run(Plan())
        is_access = outcome.raised and outcome.raised.failure.kind == Kind.ILLEGAL_MEMORY_ACCESS
        if is_access or outcome.violations:
            return _Attempt(trials, outcome, found.passes if first else 0)
    return found


def _again(found: _Attempt, most: int, seconds: float, **conditions: bool) -> _Attempt:
    """Returns a failing run under conditions that tell us more, or else the one that was found."""
    trials, passes = found.trials.under(**conditions), found.passes
    for _ in attempts(1, most, seconds):
        if (outcome := trials.run(Plan())).failures:
            return _Attempt(trials, outcome, passes)
        passes += 1
    return _Attempt(found.trials, found.outcome, passes)


def _may_be_of_checks(outcome: Outcome) -> bool:
    """Returns whether the guard or the trace may have caused the first failure.

    They launch no bad kernel. A hang would take long to see again, so it waits for `confirm`.
    """
    first = outcome.failures[0]
    return not (outcome.violations or first.kills_context or first.kind == Kind.HANG)


def _without_checks(found: _Attempt) -> _Attempt | NotReproduced:
    """Returns the attempt that shows the user's own error, or says that there is none."""
    with contextlib.suppress(Stopped):  # the report then says that nothing was confirmed
        plain = _until_it_fails(found.trials.under(guard=False, trace_nan=False))
        if plain.outcome.raised and not _is_same_error(found.outcome, plain.outcome):
            log.debug("only badbatch's checks give %s", found.outcome.failures[0])
            return plain
        # A rare error of the user's passes without the checks too, but not only without them.
        again = (found.trials.run(Plan()).failures for _ in range(FAILURES_IN_A_ROW))
        if not plain.outcome.raised and all(again):
            return NotReproduced(plain.passes + 1, found.outcome.failures[0])
    return found


def _is_same_error(guarded: Outcome, plain: Outcome) -> bool:
    assert guarded.raised and plain.raised
    first, second = guarded.raised.failure, plain.raised.failure
    # Without the guard, nothing ties an error in backward to its forward operator.
    is_same_place = first.line == second.line or plain.raised.in_backward
    return first.kind == second.kind and is_same_place and not guarded.raised.own_place


def _may_be_nan(outcome: Outcome) -> bool:
    if not outcome.violations:
        return bool(_NOT_FINITE.search(outcome.failures[0].message))
    # Cast to an index, NaN becomes the least or the greatest integer.
    return not abs(outcome.violations[0].violation.value) < 2**31 - 1
