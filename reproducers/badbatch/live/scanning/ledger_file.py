"""Passes the ledger between the command and the script's process, which may die at any time."""

import math
import pickle
import time
from pathlib import Path

from badbatch.live.scanning.ledger import Ledger

MAX_URGENT = 100
MIN_SECONDS = 0.2
TIME_SHARE = 0.02  # of the scan's time may go into saving


class LedgerFile:
    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "ledger.pickle"
        self._due = -math.inf
        self._findings = 0

    def read(self) -> Ledger:
        ledger: Ledger = pickle.loads(self._path.read_bytes())
        return ledger

    def write(self, ledger: Ledger) -> None:
        start, draft = time.monotonic(), self._path.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(ledger))
        draft.replace(self._path)
        self._due = start + max(MIN_SECONDS, (time.monotonic() - start) / TIME_SHARE)

    def write_if_due(self, ledger: Ledger) -> None:
        """Writes now and then, and at once for each of the first findings."""
        findings = min(MAX_URGENT, sum(len(each.findings) for each in ledger.loops.values()))
        if findings > self._findings or time.monotonic() >= self._due:
            self._findings = findings
            self.write(ledger)
