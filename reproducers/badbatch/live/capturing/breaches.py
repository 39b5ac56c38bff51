"""Remembers the call that broke a rule, and the error that came of it, whoever catches that."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Breach, Watch, breach_behind
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import is_ours, is_users
from badbatch.live.policy import Policy, StepCall
from badbatch.live.scopes import raised_through


@dataclass
class Breaches(Policy):
    report: Callable[[BaseException], object]
    """Is called with an error that a framework has caught."""
    _latest: Breach | None = None
    _escaped: BaseException | None = None  # from the latest step

    def on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        self.note(Breach(violation, found, call))
        return False

    def note(self, breach: Breach) -> None:
        self._latest = breach

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        self.settle()
        self._latest = None  # it holds the memory of its step
        try:
            return run()
        except Exception as error:
            self._escaped = error if self.behind(error) else None
            if _is_serving():  # the next request may be hours away
                self.settle(whoever_caught_it=True)
            raise

    def behind(self, error: BaseException | None) -> Breach | None:
        if not (error and (latest := self._latest)):
            return breach_behind(error)  # of the script's own `guard`
        checking = (x for x, _ in raised_through(error) if x.f_code is Watch.run.__code__)
        is_its = error is latest.violation or any(
            x.f_locals["call"] is latest.call for x in checking
        )
        return latest if is_its else self.behind(error.__cause__)

    def settle(self, whoever_caught_it: bool = False) -> None:
        """Reports the error that left the latest step. One that the user's code caught is meant."""
        error, self._escaped = self._escaped, None
        if not (error and self.behind(error)):
            return
        catcher = raised_through(error)[-1][0].f_code.co_filename
        if whoever_caught_it or not (is_users(catcher) or is_ours(catcher)):
            self.report(error)


def _is_serving() -> bool:
    in_loop = asyncio._get_running_loop() is not None
    return in_loop or threading.current_thread() is not threading.main_thread()
