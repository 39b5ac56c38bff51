"""The report as the library returns it: the stored fields, and the ways to show them."""

from pathlib import Path

from badbatch.contract import report as stored
from badbatch.output.html import html
from badbatch.output.terminal import ending


class Report(stored.Report):
    """What badbatch found. It prints as the command's ending, and shows as HTML in a notebook."""

    _out: Path | None = None

    def __str__(self) -> str:
        return ending(self, self._out)

    def _repr_html_(self) -> str:
        return html(self, self._out)


def shown(report: stored.Report, out: Path) -> Report:
    """Returns the report in a form that can display itself. `out` holds its files."""
    result = Report(**dict(report))
    result._out = out
    return result
