"""Stage 4: runs the result in a new process with the guard off, as the user's own code would."""

import logging
from dataclasses import dataclass, replace

from badbatch.batch.cut import Plan
from badbatch.contract.failure import Failure, Kind
from badbatch.cuda import error_texts
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.guards.select import cuda_texts_of
from badbatch.replay.outcome import Outcome
from badbatch.replay.requests import Conditions
from badbatch.search.search import Stopped

log = logging.getLogger(__name__)

LEAST_RUNS = 5  # a flaky failure may have failed every time so far


@dataclass(frozen=True)
class Confirmed:
    """The device itself fails on the result, in the same way."""

    unguarded: Outcome


@dataclass(frozen=True)
class Predicted:
    """The result breaks a rule, and this device accepts it, as it does the whole batch."""


@dataclass(frozen=True)
class Refuted:
    """The result does not fail by itself."""

    retry: Conditions | None  # under which another search may find one that does


@dataclass(frozen=True)
class Skipped:
    """The job was stopped first."""


Confirmation = Confirmed | Predicted | Refuted | Skipped


def confirm(shrunk: Shrunk, trials: Trials) -> Confirmation:
    trials, runs = shrunk.trials(trials), max(shrunk.conditions.repeats, LEAST_RUNS)
    plain = trials.under(guard=False, trace_nan=False, interprets=False, repeats=runs)
    try:
        trials.replays.runner.close()
        unguarded = plain.run_until_failure(shrunk.plan, patient=True)
        if _is_same_failure(unguarded, shrunk):
            return Confirmed(unguarded)
        log.debug("with the guard off, the result gives: %s", unguarded.failures or "no error")
        return _why_not_confirmed(shrunk, trials)
    except Stopped:
        return Skipped()


def _is_same_failure(unguarded: Outcome, shrunk: Shrunk) -> bool:
    if unguarded.raised is None:
        return False
    seen, wanted = unguarded.raised.failure, shrunk.target.failure
    broke_rule = shrunk.target.traced is not None
    if not (_is_refusal(seen, shrunk.outcome) if broke_rule else seen.kind == wanted.kind):
        return False
    if wanted.kind == Kind.ACCESS_OUT_OF_BOUNDS:  # its line is inside the kernel
        return seen.module == wanted.module or unguarded.raised.in_backward
    # Without the guard, nothing ties an error in backward to its forward operator.
    return (seen.module, seen.line) == (wanted.module, wanted.line) or unguarded.raised.in_backward


def _is_refusal(seen: Failure, guarded: Outcome) -> bool:
    """Returns whether `seen` is how the device refuses the call that broke a rule in `guarded`."""
    traced = guarded.violations[0]
    if traced.violation.kind is Kind.ACCESS_OUT_OF_BOUNDS:
        return seen.kind == Kind.ILLEGAL_MEMORY_ACCESS
    if traced.on_gpu:
        is_device_error = error_texts.kind_of(seen.message) not in (None, Kind.OUT_OF_MEMORY)
        texts = filter(None, cuda_texts_of(traced.violation))
        return is_device_error or any(text in seen.message for text in texts)
    # A CPU words its refusals in many ways. An error that outlasts the repair is none of them.
    outlasts = guarded.raised is not None and guarded.raised.failure.message == seen.message
    is_of_device = error_texts.mixes_devices(seen.message) or error_texts.needs_gpu(seen.message)
    return not (outlasts or is_of_device)


def _why_not_confirmed(shrunk: Shrunk, trials: Trials) -> Predicted | Refuted:
    conditions = replace(shrunk.conditions, repeats=1)
    if not trials.fails(shrunk.plan, patient=True):
        # It needed something that an earlier trial had left behind in the process.
        return Refuted(None if conditions.new_process else replace(conditions, new_process=True))
    unguarded = trials.under(guard=False, interprets=False)
    whole = unguarded.run(Plan()).failures if conditions.guard else []
    if whole and not error_texts.needs_gpu(whole[0].message):
        return Refuted(replace(conditions, guard=False, trace_nan=False, interprets=False))
    return Predicted() if shrunk.target.traced else Refuted(None)
