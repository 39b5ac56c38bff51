"""The report and the progress of a job, for a terminal or a pipe."""

import shlex
import shutil
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from badbatch.emit import summary
from badbatch.report import RESULT_FILES, TEST_FILE, Progress, Report

LABEL_WIDTH = 16


def ending(report: Report, out: Path) -> str:
    rows = [(summary.headline(report), report.cause), *summary.lines(report)]
    rows += [("Also", f"{summary.place(x)}: {x.message}"[:160]) for x in report.other_failures[:2]]
    rows += [("Note", note) for note in report.notes]
    files = ", ".join(name for name in RESULT_FILES if (out / name).exists())
    rows.append(("Files", f"{out}/: {files}"))
    if report.outcome == "shrunk":
        rows.append(("Next", f"pytest {shlex.quote(str(out / TEST_FILE))}"))
    return table(rows)


def table(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(_row(label, text) for label, text in rows)


class ProgressLine:
    """One line that is rewritten on a terminal. In a pipe, one line for each phase."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._live, self._phases = stream, stream.isatty(), set[str]()

    def show(self, progress: Progress) -> None:
        text = progress.phase
        if progress.elements is not None:
            text += f": {progress.elements:,} elements, {summary.counted(progress.trials, 'trial')}"
        if self._live:
            print(f"\r\x1b[K{text}", end="", file=self._stream, flush=True)
        elif progress.phase not in self._phases:
            print(text, file=self._stream, flush=True)
        self._phases.add(progress.phase)

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=self._stream, flush=True)


def _row(label: str, text: str) -> str:
    # A message of the user's must not move the cursor or set colours.
    text = "".join(char if char.isprintable() else " " for char in text)
    return textwrap.fill(
        text,
        shutil.get_terminal_size((10_000, 0)).columns,
        initial_indent=label.ljust(LABEL_WIDTH),
        subsequent_indent=" " * LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
