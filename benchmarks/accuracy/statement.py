"""Splits a report's text into statements, each of which is true, false or unjudged."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from benchmarks.accuracy import cuts, plain
from benchmarks.accuracy.draw import Draw
from benchmarks.accuracy.result import Result
from benchmarks.accuracy.subject import Batch

PATH = r"(?:inputs\['\w+'\](?:\[\d+\]\.\w+)?|targets)"
CELLS = rf"{PATH}\[[\d:, ]+\]"
VALUE = r"(?:-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|NaN|-?inf|True|False)"
AXIS = r"(?P<axis>[^,;.]+)"
ALONG = rf"(?:tokens|frames|positions)(?: along {AXIS})?"  # only the axis "length" goes unnamed
_JOINTS = re.compile(r"(?:[\s;,.:]|\b(?:and|so|then|before that)\b)*")


@dataclass(frozen=True)
class Statement:
    field: str
    text: str
    holds: bool | None
    """None where no form matches the text."""


@dataclass(frozen=True)
class Case:
    """What a statement is checked against."""

    draw: Draw
    result: Result

    @cached_property
    def trace(self) -> plain.Trace:
        return plain.trace(self.draw.subject, self.draw.fault.batch)


Form = tuple[str, Callable[..., bool | None]]
"""A pattern, and a check that takes the case and the pattern's named groups."""


def statements(field: str, text: str, forms: Sequence[Form], case: Case) -> Iterator[Statement]:
    """Checks each match of a form. Whatever no form covers is yielded as unjudged."""
    for pattern, check in forms:
        for match in re.finditer(pattern, text):
            yield Statement(field, match[0], check(case, **match.groupdict()))
        text = re.sub(pattern, "\0", text)
    for rest in text.split("\0"):
        if not _JOINTS.fullmatch(rest):
            yield Statement(field, rest.strip(" ;,."), None)


def number(text: str) -> float:
    return float(text == "True") if text in ("True", "False") else float(text)


def named_cells(case: Case, text: str) -> tuple[str, Tensor] | None:
    """Reads `PATH[2, 3:5]` as a path and True at those cells. None if the batch lacks them."""
    path, _, index = text.removesuffix("]").rpartition("[")
    parts = [
        slice(*(int(end) if end else None for end in part.split(":"))) if ":" in part else int(part)
        for part in index.replace(" ", "").split(",")
    ]
    try:
        cells = torch.zeros(case.draw.fault.batch[path].shape, dtype=torch.bool)
        cells[tuple(parts)] = True
    except (KeyError, IndexError):
        return None
    return (path, cells) if cells.any() else None


def are_planted(case: Case, text: str) -> bool:
    found, planted = named_cells(case, text), case.draw.fault.planted
    return bool(found and found[0] in planted and planted[found[0]][found[1]].all())


def all_hold(case: Case, text: str, value: str) -> bool:
    """Whether the named cells of the batch as given all have this value."""
    if not (found := named_cells(case, text)):
        return False
    values = case.draw.fault.batch[found[0]][found[1]].double()
    return bool(values.isclose(torch.tensor(number(value)).double(), 1e-7, 0, True).all())


def axis_named(case: Case, name: str | None) -> str | None:
    """Returns the builder's letter for one of the report's axes, if all its dimensions agree."""
    dims = (
        dim
        for axis in case.result.report.axes
        if axis.name == (name or "length")
        for dim in axis.dims
    )
    places = (dim.rpartition(":") for dim in dims)
    letters = {case.draw.subject.axes.get(path, "")[int(dim) :][:1] for path, _, dim in places}
    return letters.pop() if len(letters) == 1 and letters <= set(cuts.AXES) else None


def passes(case: Case, batch: Batch) -> bool:
    return plain.run(case.draw.subject, batch) is None
