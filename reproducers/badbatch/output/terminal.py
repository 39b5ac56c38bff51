"""Prints the report and the progress of a job, for a terminal or a pipe."""

import math
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TextIO

from badbatch.contract.errors import printable
from badbatch.contract.report import Progress, Report
from badbatch.output import summary
from badbatch.output.results.files import REPORT_MARKDOWN

LABEL_WIDTH = 16
MAX_ROW_LENGTH = 400
MAX_SHAPES = 3
SCREEN_LINES = 24
REMINDER_SECONDS = 30.0


def ending(report: Report, out: Path | None, then: Sequence[tuple[str, str]] = ()) -> str:
    """Fits one screen. Remarks give way first, from the last, since report.md has them all.

    `then` holds the last lines.
    """
    facts = [(summary.headline(report), report.cause)]
    for label, text in summary.lines(report):
        facts += [(label, text), *(_shapes(report) if label == "Size" else ())]
    facts = [(label, _clipped(text, MAX_ROW_LENGTH)) for label, text in facts]
    remarks, last = list(summary.remarks(report)), [*summary.next_steps(report, out), *then]
    height = max(SCREEN_LINES, shutil.get_terminal_size().lines)
    for count in range(len(remarks), -1, -1):
        left_out = summary.counted(len(remarks) - count, "remark")
        more = [("More", f"{left_out} in {REPORT_MARKDOWN}")] if remarks[count:] else []
        text = table([*facts, *remarks[:count], *more, *last])
        if len(text.splitlines()) < height:
            break
    return text


def table(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(_row(label, text) for label, text in rows)


def is_interactive(stream: TextIO | None) -> bool:
    """Returns whether `stream` is a terminal on which a line can be rewritten."""
    return bool(stream and stream.isatty() and os.environ.get("TERM") != "dumb")


class ProgressLine:
    """One line that is rewritten on a terminal. In a pipe, a line per phase and a reminder."""

    def __init__(self, stream: TextIO | None, now: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._now = stream, now
        self._live = is_interactive(stream)
        self._phases = set[str]()
        self._cause: str | None = None
        self._text, self._written_at = "", -math.inf

    @classmethod
    def on_stderr(cls, quiet: bool) -> "ProgressLine":
        return cls(None if quiet else sys.stderr)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._live and self._text:
            self._write("\r\x1b[K")

    def show(self, progress: Progress) -> None:
        if progress.cause and progress.cause != self._cause:
            self._cause = progress.cause
            self.keep(f"found: {_clipped(progress.cause, MAX_ROW_LENGTH)}")
        if progress.elements is None:
            self.say(progress.phase)
        else:
            size = summary.counted(progress.elements, "element")
            self.say(progress.phase, f"{size}, {summary.counted(progress.trials, 'trial')}")

    def keep(self, text: str) -> None:
        """Writes a line that stays, above the one that is rewritten."""
        erase = "\r\x1b[K" if self._live else ""
        self._write(f"{erase}{_printable(text)}\n")
        self._text = ""

    def say(self, phase: str, detail: str = "") -> None:
        text = _printable(f"{phase}: {detail}" if detail else phase)
        if self._live:
            if text != self._text:
                self._write(f"\r\x1b[K{_clipped(text, self._width())}")
        elif phase not in self._phases or self._now() >= self._written_at + REMINDER_SECONDS:
            self._write(f"{text}\n")
        self._text = text
        self._phases.add(phase)

    def _width(self) -> int:
        """Returns the columns to use. A line that wraps could not be rewritten."""
        try:
            assert self._stream
            return (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1
        except OSError:
            return 79

    def _write(self, text: str) -> None:
        self._written_at = self._now()
        if self._stream:
            try:
                print(text, end="", file=self._stream, flush=True)
            except OSError:  # nobody reads it any more, which is no reason to end the search
                self._stream, self._live = None, False


def _shapes(report: Report) -> list[tuple[str, str]]:
    cut = [f"{x.path} {x.before} -> {x.after}" for x in report.shapes if x.before != x.after]
    if len(cut) > MAX_SHAPES:
        cut[MAX_SHAPES - 1 :] = [f"and {len(cut) - MAX_SHAPES + 1:,} more"]
    return [("" if number else "Shapes", text) for number, text in enumerate(cut)]


def _row(label: str, text: str) -> str:
    return textwrap.fill(
        _printable(text),
        shutil.get_terminal_size((10_000, 0)).columns,
        initial_indent=label.ljust(LABEL_WIDTH),
        subsequent_indent=" " * LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _printable(text: str) -> str:
    return printable(text).replace("\n", " ")


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
