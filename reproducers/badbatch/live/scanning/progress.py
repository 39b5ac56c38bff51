"""Says how far a scan has come, how fast it goes, and how long it will take."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from badbatch.live.scanning.ledger import Ledger
from badbatch.live.scanning.result import counts
from badbatch.output.summary import counted

LEAST_SECONDS = 1.0  # before a rate means anything


@dataclass
class Progress:
    now: Callable[[], float] = time.monotonic
    _first: tuple[float, int] | None = None  # when the count first moved, and where it stood
    _before: int | None = None

    def of(self, ledgers: Sequence[Ledger]) -> tuple[str, float | None]:
        """Returns a text, and the share that is done if that is known. Each ledger is a rank's."""
        loops = [each.relevant() for each in ledgers]
        checked, total = map(sum, zip(*map(counts, loops), strict=True))
        bad = sum(len(loop.bad) for own in loops for loop in own)
        rate = self._rate(checked)
        speed = f", {rate:,.{0 if rate >= 10 else 1}f} a second" if rate else ""
        if not (total and all(loop.is_counted for own in loops for loop in own)):
            return f"{counted(checked, 'sample')}, {bad:,} bad{speed}", None
        left = f", {timedelta(seconds=round((total - checked) / rate))} left" if rate else ""
        return f"{checked:,} of {total:,}, {bad:,} bad{speed}{left}", checked / total

    def _rate(self, checked: int) -> float:
        """Leaves out the script's start, and what a scan that is resumed had checked before."""
        if self._first is None and self._before not in (None, checked):
            self._first = self.now(), checked
        self._before = checked
        if self._first is None or (seconds := self.now() - self._first[0]) < LEAST_SECONDS:
            return 0.0
        return max(0, checked - self._first[1]) / seconds
