"""Tells the user how far a job has come, and keeps the history of its gains for the report."""

import time
from collections.abc import Callable

from badbatch.batch.layout import Layout
from badbatch.contract.report import Progress
from badbatch.search.search import Candidate

QUIET_SECONDS = 0.1  # between two messages that say nothing new but the number of trials


class ProgressReporter:
    """Counts the trials of all of a job's searches. The first replay is trial 1."""

    def __init__(self, send: Callable[[Progress], None], elements: int) -> None:
        self.trials = 1
        self.history = [(1, elements)]  # the number of trials and of elements at each gain
        self._send = send
        self._cause: str | None = None
        self._latest: tuple[str, Candidate, float] = ("", (), 0)
        send(Progress(phase="replaying", elements=elements))

    def tell_cause(self, cause: str | None) -> None:
        self._cause = cause
        if cause:
            self._send(Progress(phase="replaying", elements=self.history[0][1], cause=cause))

    def count_trial(self) -> None:
        self.trials += 1

    def show(self, phase: str, layout: Layout, best: Candidate) -> None:
        shown_phase, shown_best, shown_at = self._latest
        is_news = (phase, best) != (shown_phase, shown_best)
        if not is_news and time.monotonic() <= shown_at + QUIET_SECONDS:
            return
        self._latest = phase, best, time.monotonic()
        elements = layout.elements(best)
        if elements != self.history[-1][1]:
            self.history.append((self.trials, elements))
        pairs = zip(layout.axes, best, strict=False)
        spans = {axis.key: list(kept.spans) for axis, kept in pairs if len(kept) < axis.size}
        # None until something is cut, so that it does not replace the best of an earlier attempt.
        self._send(
            Progress(
                phase=phase,
                trials=self.trials,
                elements=elements,
                best=spans or None,
                cause=self._cause,
            )
        )
