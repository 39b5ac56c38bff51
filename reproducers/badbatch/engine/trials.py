"""Runs replays under the conditions in which the bug shows, and counts them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from badbatch.axes.cut import Plan
from badbatch.engine.target import Target
from badbatch.replay.device import SURVIVABLE
from badbatch.replay.outcome import Outcome, Trial
from badbatch.replay.process import ProcessRunner
from badbatch.search.search import Stopped, Verdict

SLOWDOWN = 10  # a replay that takes this many times the slowest so far has hung
LEAST_TIMEOUT = 5.0
LEAST_HANG = 2.0  # when the bug is a hang, every failing trial waits this long


@dataclass
class Trials:
    replayer: ProcessRunner
    on_cpu: bool
    longest_timeout: float
    stopped: Callable[[], bool]
    conditions: Trial = field(default_factory=Trial)
    fresh: bool = False  # one process per replay, for state that no snapshot reaches
    repeats: int = 1  # passes in a row that clear a candidate of a flaky failure
    bug: Target | None = None
    replays: int = 0
    redirected: bool = False
    written_for_cpu: bool = False
    _slowest: float = 0

    def run(self, plan: Plan, patient: bool = False, **changes: Any) -> Outcome:
        """One replay. `changes` override fields of the conditions."""
        if self.stopped():
            raise Stopped
        self.replays += 1
        trial = replace(self.conditions, plan=plan, **changes)
        outcome = self.replayer.run(trial, self._timeout(patient), self.stopped)
        self.redirected |= outcome.redirected
        self.written_for_cpu |= outcome.written_for_cpu
        raised = outcome.raised
        if not raised or raised.failure.kind != "hang":
            self._slowest = max(self._slowest, outcome.seconds)
        # Code that we cannot see into may go on failing, and a CPU has no device to ask.
        harmless = not raised or raised.by_torch or raised.failure.kind in SURVIVABLE
        unexplained = not (harmless or outcome.violations)
        is_bug = raised and (self.bug is None or raised.failure == self.bug.failure)
        if self.fresh or (self.on_cpu and unexplained and is_bug):
            self.replayer.replace()
        return outcome

    def judge(self, plan: Plan, **changes: Any) -> tuple[Verdict, Outcome]:
        assert self.bug
        for _ in range(self.repeats):
            outcome = self.run(plan, **changes)
            if outcome.failures:
                break
        return self.bug.verdict(outcome), outcome

    def _timeout(self, patient: bool) -> float:
        if self.bug is None:
            return self.longest_timeout
        least = LEAST_HANG if self.bug.failure.kind == "hang" and not patient else LEAST_TIMEOUT
        return max(least, min(self.longest_timeout, SLOWDOWN * self._slowest))
