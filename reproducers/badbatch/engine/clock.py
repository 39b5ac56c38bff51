"""Says when to stop. The search ends first, and leaves time to confirm and test its result."""

import math
import time

LEAST_WRAP_UP_SECONDS = 60.0


class Clock:
    def __init__(self) -> None:
        self.started = False
        self.interrupted = False
        self._search_ends = self._all_ends = math.inf

    def start(self, budget: float) -> None:
        self.started = True
        self._end_by(budget, budget + max(budget, LEAST_WRAP_UP_SECONDS))

    def stop(self, grace: float) -> None:
        self.interrupted = True
        self._end_by(0, grace)

    def search_is_over(self) -> bool:
        return time.monotonic() >= self._search_ends

    def all_is_over(self) -> bool:
        return time.monotonic() >= self._all_ends

    def _end_by(self, search: float, everything: float) -> None:
        now = time.monotonic()
        self._search_ends = min(self._search_ends, now + search)
        self._all_ends = min(self._all_ends, now + everything)
