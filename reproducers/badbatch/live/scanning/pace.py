"""Decides how long a script may go on with nothing to check.

Short epochs bring it to its last loader soon. Whole ones bring it to what comes every so many
steps. So epochs keep their length until the spare time is used up, and then have one batch.
"""

import time

from badbatch.live.scanning.ledger import Ledger

SPARE_SECONDS = 3.0  # in the first round
PATIENT_SECONDS = 60.0  # in a round for what short epochs did not reach
RETURNS = 3  # to a loop within an epoch, which it takes to tell its suspects apart
IDLE_SECONDS = 5.0
IDLE_SECONDS_WITH_WORK_AHEAD = 60.0


class Pace:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._spent, self._useful_at = 0.0, time.monotonic()

    def has_spare_time(self) -> bool:
        if any(self._spent < PATIENT_SECONDS + RETURNS * x for x in self._ledger.awaited()):
            return True
        is_within = self._spent < self._ledger.spare_seconds
        return is_within and (self._spent < SPARE_SECONDS or self._has_work())

    def note(self, since: float, is_useful: bool) -> None:
        """Notes what the time from `since` until now went into."""
        now = time.monotonic()
        if is_useful or self.has_spare_time():
            self._useful_at = now
        self._spent += 0 if is_useful else now - since

    def is_over(self) -> bool:
        if (idle := time.monotonic() - self._useful_at) < IDLE_SECONDS:
            return False
        if not any(each.attempt.has_run for each in self._ledger.loops.values()):
            return False  # the script is still setting up
        return idle > IDLE_SECONDS_WITH_WORK_AHEAD or not self._has_work()

    def _has_work(self) -> bool:
        ledger = self._ledger
        is_before_error = ledger.doubted and ledger.round.passes <= ledger.doubted.passes
        return bool(is_before_error or ledger.unread() or ledger.unfinished())
