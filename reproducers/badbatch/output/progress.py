"""Shows how far a job has come: as a bar on a terminal, and as plain lines in a pipe."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from badbatch.contract.report import Progress
from badbatch.output import summary
from badbatch.output.terminal import MAX_ROW_LENGTH, clipped, one_line

REMINDER_SECONDS = 30.0
BAR_WIDTH = 20


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # nobody reads it any more, which is no reason to end the search


class ProgressLine:
    """One line that is rewritten on a terminal. In a pipe, a line per phase and a reminder."""

    def __init__(self, stream: TextIO | None, now: Callable[[], float] = time.monotonic) -> None:
        self._console = _Console(
            file=stream, quiet=not stream, force_terminal=_is_tty(stream), force_jupyter=False
        )
        # It may run in the user's process, so it starts no thread and leaves their streams alone.
        plain = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
        self._live = Live(console=self._console, transient=True, **plain)  # type: ignore[arg-type]
        self._now, self._written_at = now, -math.inf
        self._phases = set[str]()
        self._cause: str | None = None
        self._text = ""

    @classmethod
    def on_stderr(cls, quiet: bool) -> "ProgressLine":
        return cls(None if quiet else sys.stderr)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def show(self, progress: Progress) -> None:
        if progress.cause and progress.cause != self._cause:
            self._cause = progress.cause
            self.keep(f"found: {clipped(progress.cause, MAX_ROW_LENGTH)}")
        if progress.elements is None:
            self.say(progress.phase)
        else:
            size = summary.counted(progress.elements, "element")
            self.say(progress.phase, f"{size}, {summary.counted(progress.trials, 'trial')}")

    def keep(self, text: str) -> None:
        """Writes a line that stays, above the one that is rewritten."""
        self._written_at = self._now()
        with contextlib.suppress(OSError):
            self._console.print(Text(one_line(text)), soft_wrap=True)

    def say(self, phase: str, detail: str = "", share: float | None = None) -> None:
        """Shows the current phase. `share` is how much of it is done, if that is known."""
        text = one_line(f"{phase}: {detail}" if detail else phase)
        if not self._console.is_interactive:
            if phase not in self._phases or self._now() >= self._written_at + REMINDER_SECONDS:
                self.keep(text)
        elif text != self._text:
            line = Table.grid(Column(no_wrap=True), padding=(0, 1))
            bar = [] if share is None else [ProgressBar(1, share, BAR_WIDTH)]
            line.add_row(Text(text), *bar)
            with contextlib.suppress(OSError):  # a terminal that has been closed
                self._live.start()
                self._live.update(line, refresh=True)
        self._text = text
        self._phases.add(phase)


def is_interactive(stream: TextIO | None) -> bool:
    """Returns whether `stream` is a terminal on which a line can be rewritten."""
    return Console(file=stream, force_terminal=_is_tty(stream)).is_interactive


def _is_tty(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty())  # whatever FORCE_COLOR says: a log wants plain lines
