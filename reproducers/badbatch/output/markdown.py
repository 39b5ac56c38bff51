"""Renders `report.md`, ready to paste into a bug report."""

import re
from collections.abc import Iterable

from badbatch.contract.errors import printable
from badbatch.contract.report import Report
from badbatch.output import summary

_MARKUP = re.compile(
    r"""
    # Code is shown as it is, so it counts only where every renderer sees it: after a space, which
    # ends a bare URL, and without a bar, which ends a table's cell.
    (?P<code> (?<!\S) `[^`|]+` (?!`) )
    | [\\<*~`] | &(?=\#?\w+;) | (?<=\])[(:]
    | (?<!\w) _+  # within a word, an underscore starts no emphasis
    | ^[-+\#>] | ^\d+[.)](?!\S)  # a list, a heading or a quotation
    """,
    re.VERBOSE,
)


def markdown(report: Report) -> str:
    blocks = [
        "# badbatch report",
        f"**{summary.headline(report)}:** {_text(report.cause)}",
        "\n".join(f"- **{label}:** {_text(text)}" for label, text in summary.lines(report)),
    ]
    if report.failure and report.failure.message:
        blocks.append(_fenced(report.failure.message))
    if report.operators:
        blocks += ["## In plain PyTorch", _fenced("\n".join(report.operators), "python")]
    if report.shapes:
        matters = set(report.values_that_matter)
        rows = (
            (x.path, x.before, x.after, "yes" if x.path in matters else "") for x in report.shapes
        )
        blocks += ["## Batch", _table(("Part", "Before", "After", "Values matter"), rows)]
    if report.other_failures:
        others = ((each.place, each.message[:200]) for each in report.other_failures)
        blocks += ["## Other failures met on the way", _table(("Where", "Message"), others)]
    if report.notes:
        blocks += ["## Notes", "\n".join(f"- {_text(note)}" for note in report.notes)]
    return printable("\n\n".join(blocks)) + "\n"


def _table(header: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> str:
    body = [[_text(str(cell)).replace("|", "\\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _text(text: str) -> str:
    """Escapes text to one line whose only markup is `code`. Paths stay as they are."""
    line = " ".join(printable(text).split())
    return _MARKUP.sub(lambda x: x["code"] or re.sub(r"\D", r"\\\g<0>", x[0]), line)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.strip()}\n{fence}"
