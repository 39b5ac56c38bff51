"""Says when each part of a job must stop: the search, the diagnosis, the audit, the test."""

import math
import time

LEAST_DIAGNOSIS_SECONDS = 5.0
LEAST_WRAP_UP_SECONDS = 60.0


class Deadline:
    """Nothing is due until `start`. `stop` may be called from another thread."""

    def __init__(self) -> None:
        self.started = False
        self.interrupted = False  # by the user, or at a limit of the sandbox
        self._search_ends = self._diagnosis_ends = self._all_ends = math.inf

    def start(self, budget: float) -> None:
        """Gives the search `budget` seconds. The diagnosis may add 25%, and the whole job 100%."""
        self.started = True
        diagnosis = budget + max(budget / 4, LEAST_DIAGNOSIS_SECONDS)
        self._end_by(budget, diagnosis, budget + max(budget, LEAST_WRAP_UP_SECONDS))

    def stop(self, grace: float) -> None:
        """Ends the search now, and the whole job within `grace` seconds."""
        self.interrupted = True
        self._end_by(0, grace / 3, grace)

    def search_is_over(self) -> bool:
        return time.monotonic() >= self._search_ends

    def diagnosis_is_over(self) -> bool:
        return time.monotonic() >= self._diagnosis_ends

    def audit_is_over(self) -> bool:
        """The audit has half of the time that the diagnosis leaves for the rest."""
        return time.monotonic() >= (self._diagnosis_ends + self._all_ends) / 2

    def all_is_over(self) -> bool:
        return time.monotonic() >= self._all_ends

    def _end_by(self, search: float, diagnosis: float, everything: float) -> None:
        now = time.monotonic()
        self._search_ends = min(self._search_ends, now + search)
        self._diagnosis_ends = min(self._diagnosis_ends, now + diagnosis)
        self._all_ends = min(self._all_ends, now + everything)
