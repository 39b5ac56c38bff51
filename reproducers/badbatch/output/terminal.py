"""Lays out the report of a job, for a terminal or a pipe."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from badbatch.contract.errors import printable
from badbatch.contract.report import Report
from badbatch.output import summary
from badbatch.output.results.files import REPORT_MARKDOWN

LABEL_WIDTH = 16
MAX_ROW_LENGTH = 400
MAX_SHAPES = 3
SCREEN_LINES = 24


def ending(report: Report, out: Path | None, then: Sequence[tuple[str, str]] = ()) -> str:
    """Returns the report's summary, fitted to one screen. `then` holds its last lines.

    Remarks give way first, from the last, since report.md has them all.
    """
    facts = [(summary.headline(report), report.cause)]
    for label, text in summary.lines(report):
        facts += [(label, text), *(_shapes(report) if label == "Size" else ())]
    facts = [(label, clipped(text, MAX_ROW_LENGTH)) for label, text in facts]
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
    """Lays labelled texts out for the terminal's width. In a pipe, each stays on one line."""
    if not (width := shutil.get_terminal_size((0, 0)).columns):
        return "\n".join(f"{label:{LABEL_WIDTH}}{one_line(text)}".rstrip() for label, text in rows)
    grid = Table.grid(Column(width=LABEL_WIDTH), Column(overflow="fold"))
    for label, text in rows:
        grid.add_row(Text(label), Text(one_line(text)))
    lines = Console(width=width, force_jupyter=False).render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def _shapes(report: Report) -> list[tuple[str, str]]:
    cut = [f"{x.path} {x.before} -> {x.after}" for x in report.shapes if x.before != x.after]
    if len(cut) > MAX_SHAPES:
        cut[MAX_SHAPES - 1 :] = [f"and {len(cut) - MAX_SHAPES + 1:,} more"]
    return [("" if number else "Shapes", text) for number, text in enumerate(cut)]


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
