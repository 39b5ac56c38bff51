"""Tells of a scan's ledger often enough to show progress, and to outlive a script that dies."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from badbatch.live.scanning.ledger import Ledger

MAX_URGENT = 100
MIN_SECONDS = 0.2
TIME_SHARE = 0.02  # of the scan's time may go into telling


@dataclass
class Updates:
    """Tells now and then, and at once for each of the first findings."""

    tell: Callable[[Ledger], None]
    _due: float = -math.inf
    _findings: int = 0
    _was_careful: bool = False

    def __call__(self, ledger: Ledger) -> None:
        findings = min(MAX_URGENT, sum(len(each.findings) for each in ledger.loops.values()))
        is_careful = ledger.careful_for > 0 or self._was_careful
        self._was_careful = ledger.careful_for > 0
        if is_careful or findings > self._findings or time.monotonic() >= self._due:
            start, self._findings = time.monotonic(), findings
            self.tell(ledger)
            self._due = start + max(MIN_SECONDS, (time.monotonic() - start) / TIME_SHARE)
