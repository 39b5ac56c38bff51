"""Runs trials under the conditions in which the failure shows, and judges each one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from badbatch.batch.cut import Plan
from badbatch.bundle.input_files import InputFiles
from badbatch.bundle.step.constructors import Constructor
from badbatch.contract.failure import Kind
from badbatch.engine.target import Target
from badbatch.replay.outcome import Outcome
from badbatch.replay.requests import Conditions, FindConstructors, Trial, TrialRequest
from badbatch.search.search import Verdict, stop_if
from badbatch.secrets.patterns import masked

SLOWDOWN = 10  # a run that takes this many times the slowest so far has hung
LEAST_TIMEOUT = 5.0
LEAST_HANG = 2.0  # when the failure is a hang, every failing trial waits this long


class Runner(Protocol):
    """Runs trials somewhere. In a job that is a `replay.process.ProcessRunner`."""

    restarts: int
    on_early: Callable[[Outcome], None]  # hears of a first violation, as the trial runs on

    def run(self, trial: TrialRequest, timeout: float, stopped: Callable[[], bool]) -> Outcome: ...

    def restart(self) -> None:
        """Gives the next trial a new process, and counts that in `restarts`."""

    def close(self) -> None:
        """Ends the process. A later trial starts a new one."""


@dataclass
class Replays:
    """A runner, and the totals over all that it has run. Only `run` changes them."""

    runner: Runner
    on_cpu: bool
    longest_timeout: float
    secrets: Collection[str] = ()  # masked in each error, before anything shortens or quotes it
    files: InputFiles = field(default_factory=InputFiles)  # no outcome counts once one has changed
    count: int = 0
    slowest: float = 0
    redirected: bool = False
    written_for_cpu: bool = False
    launched_triton: bool = False

    def run(self, trial: TrialRequest, timeout: float, stopped: Callable[[], bool]) -> Outcome:
        self.count += 1
        with self.files.being_mapped():
            outcome = self.runner.run(trial, timeout, stopped)
        if raised := outcome.raised:
            failure = replace(raised.failure, message=masked(raised.failure.message, self.secrets))
            outcome = replace(outcome, raised=replace(raised, failure=failure))
        self.launched_triton |= outcome.launched_triton
        self.redirected |= outcome.redirected
        self.written_for_cpu |= outcome.written_for_cpu
        if not (outcome.raised and outcome.raised.failure.kind == Kind.HANG):
            self.slowest = max(self.slowest, outcome.seconds)
        return outcome


@dataclass(frozen=True)
class Trials:
    """Runs trials under fixed conditions, until `stopped` says to raise `Stopped` instead."""

    replays: Replays
    stopped: Callable[[], bool]
    conditions: Conditions = field(default_factory=Conditions)
    target: Target | None = None  # None until the failure has been reproduced

    def under(self, **conditions: Any) -> "Trials":
        return replace(self, conditions=replace(self.conditions, **conditions))

    def run(self, plan: Plan, patient: bool = False, **extras: Any) -> Outcome:
        """Runs the step once on the batch that `plan` makes. `extras` are fields of a `Trial`."""
        return self._ask(Trial(plan, self.conditions, **extras), patient)

    def constructors(self) -> Mapping[str, Constructor]:
        """Returns the calls that build the model and its loss anew, where those are known."""
        return self._ask(FindConstructors(self.conditions), patient=False).constructors

    def _ask(self, request: TrialRequest, patient: bool) -> Outcome:
        stop_if(self.stopped())
        outcome = self.replays.run(request, self._timeout(patient), self.stopped)
        if self.conditions.new_process or self._may_have_left_state(outcome):
            self.replays.runner.restart()
        return outcome

    def run_until_failure(self, plan: Plan, **extras: Any) -> Outcome:
        """Runs the step until it fails, or has passed `conditions.repeats` times."""
        for _ in range(self.conditions.repeats):
            if (outcome := self.run(plan, **extras)).failures:
                break
        return outcome

    def judge(self, plan: Plan, **extras: Any) -> tuple[Verdict, Outcome]:
        """Runs the step, and compares the outcome with the target."""
        assert self.target
        outcome = self.run_until_failure(plan, **extras)
        return self.target.verdict(outcome), outcome

    def fails(self, plan: Plan, **extras: Any) -> bool:
        return self.judge(plan, **extras)[0] is Verdict.FAILS

    def passes(self, plan: Plan, **extras: Any) -> bool:
        return self.judge(plan, **extras)[0] is Verdict.PASSES

    def _may_have_left_state(self, outcome: Outcome) -> bool:
        """Returns whether an extension's error on a CPU may make every later trial fail too."""
        raised = outcome.raised
        if not (self.replays.on_cpu and raised) or outcome.violations:
            return False
        is_target = self.target is None or raised.failure == self.target.failure
        return is_target and not (raised.by_torch or raised.failure.is_survivable)

    def _timeout(self, patient: bool) -> float:
        longest = self.replays.longest_timeout
        if self.target is None:
            return longest
        expects_hang = self.target.failure.kind == Kind.HANG and not patient
        least = LEAST_HANG if expects_hang else LEAST_TIMEOUT
        return max(least, min(longest, SLOWDOWN * self.replays.slowest))
