"""Passes a scan's ledger on often enough to show progress, and to outlive a script that dies."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from badbatch.live.scanning.ledger import Ledger

MAX_URGENT = 100
MIN_SECONDS = 0.2
TIME_SHARE = 0.02  # of the scan's time may go into telling


@dataclass
class Throttle:
    """Calls `tell` now and then, and at once for each of the first convictions."""

    tell: Callable[[Ledger], None]
    _due: float = -math.inf
    _convictions: int = 0
    _was_careful: bool = False

    def __call__(self, ledger: Ledger) -> None:
        convictions = min(MAX_URGENT, sum(len(each.convictions) for each in ledger.loops.values()))
        is_careful = ledger.careful_for > 0 or self._was_careful
        self._was_careful = ledger.careful_for > 0
        if is_careful or convictions > self._convictions or time.monotonic() >= self._due:
            start, self._convictions = time.monotonic(), convictions
            self.tell(ledger)
            self._due = start + max(MIN_SECONDS, (time.monotonic() - start) / TIME_SHARE)
