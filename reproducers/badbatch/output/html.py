"""Renders the report for a notebook. It loads nothing, and inherits the page's colours."""

from collections.abc import Iterable
from html import escape
from pathlib import Path

from badbatch.contract.report import Report
from badbatch.output import summary

MAX_SHAPES = 20
_CELL = "text-align:left;vertical-align:top;padding:.2em 1.2em .2em 0;overflow-wrap:anywhere"
_CARD = "border-left:4px solid {};padding:.2em 1em;max-width:60em"
_FOUND, _NOT_FOUND = "#d9480f", "#868e96"


def html(report: Report, out: Path | None) -> str:
    facts = [*summary.lines(report), *summary.remarks(report), *summary.next_steps(report, out)]
    shapes = [(x.path, f"{x.before} -> {x.after}") for x in report.shapes[:MAX_SHAPES]]
    if more := report.shapes[MAX_SHAPES:]:
        shapes.append(("...", f"{len(more):,} more"))
    style = _CARD.format(_FOUND if report.outcome == "shrunk" else _NOT_FOUND)
    return (
        # The classes keep a notebook from setting the text between two `$` as a formula.
        f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
        f'<p style="font-size:1.15em"><b>{summary.headline(report)}:</b> {escape(report.cause)}</p>'
        + _table(facts)
        + (f"<details><summary>Shapes</summary>{_table(shapes)}</details>" if shapes else "")
        + "</div>"
    )


def _table(rows: Iterable[tuple[str, str]]) -> str:
    body = "".join(
        f'<tr style="background:none"><th style="{_CELL};white-space:nowrap">{escape(label)}</th>'
        f'<td style="{_CELL}">{escape(text)}</td></tr>'
        for label, text in rows
    )
    return f'<table style="margin-left:0;table-layout:auto">{body}</table>'
