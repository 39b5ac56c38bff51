"""The forms of a report's `control`. Each is checked by running the batch that it describes."""

import torch

from benchmarks.accuracy import cuts, plain
from benchmarks.accuracy.statement import (
    AXIS,
    CELLS,
    PATH,
    VALUE,
    Case,
    Form,
    all_hold,
    are_planted,
    axis_named,
    named_cells,
    number,
    passes,
)
from benchmarks.accuracy.subject import Batch


def _repaired(
    case: Case, cells: str, more: str | None, bad: str | None, verb: str, good: str | None
) -> bool:
    """Changes exactly what is named in the batch as given: those cells, and the listed others."""
    fault, listed = case.draw.fault, case.result.report.offenders
    if not ((named := named_cells(case, cells)) and listed and are_planted(case, cells)):
        return False
    marks = {named[0]: named[1].clone()}
    for path, at in listed.cells if more else ():
        marks.setdefault(path, torch.zeros_like(fault.batch[path], dtype=torch.bool))[tuple(at)] = (
            True
        )
    count = sum(int(each.sum()) for each in marks.values())
    if more and count != min(1 + int(more.replace(",", "")), len(listed.cells)):
        return False
    if bad and not all_hold(case, cells, bad):
        return False
    cured = fault.fix(fault.batch)
    values = {
        x: cured[x] if good is None else torch.full_like(cured[x], number(good)) for x in marks
    }
    batch = fault.given | {x: values[x].where(marks[x], fault.given[x]) for x in marks}
    return _ends_as_said(case, batch, verb)


def _ends_as_said(case: Case, batch: Batch, verb: str) -> bool:
    error = plain.run(case.draw.subject, batch)
    return (
        error is None
        if verb.startswith("pass")
        else bool(error and not case.draw.error.is_like(error))
    )


def _changed(case: Case, cells: str | None, path: str | None) -> bool:
    fault = case.draw.fault
    is_planted = are_planted(case, cells) if cells else path in fault.planted
    return is_planted and passes(case, fault.fix(case.result.smallest))


def _at_length(case: Case, axis: str, long: str, short: str, verb: str) -> bool:
    subject, batch = case.draw.subject, case.draw.fault.given
    if axis_named(case, axis) != "l" or passes(case, cuts.truncated(subject, batch, int(long))):
        return False
    return _ends_as_said(case, cuts.truncated(subject, batch, int(short)), verb)


def _without_rows(case: Case, rows: str, verb: str) -> bool:
    subject, batch = case.draw.subject, case.draw.fault.given
    return _ends_as_said(case, cuts.without(subject, batch, map(int, rows.split(" and "))), verb)


def _shorter(case: Case, axis: str, short: str) -> bool | None:
    subject, smallest = case.draw.subject, case.result.smallest
    if not (letter := axis_named(case, axis)):
        return None
    long = max(cuts.sizes(subject, smallest, letter))
    ends = range(int(short)), range(long - int(short), long)
    return any(passes(case, cuts.keep(subject, smallest, letter, each)) for each in ends)


def _moved(case: Case, axis: str, good: str) -> bool | None:
    batch = case.draw.fault.batch
    for each in case.result.report.axes:
        if not (letter := axis_named(case, each.name)):
            return None
        kept = [index for span in each.kept for index in range(*span)]
        shift = int(good) - kept[0] if each.name == axis else 0
        batch = cuts.keep(case.draw.subject, batch, letter, [index + shift for index in kept])
    return passes(case, batch)


_VERB = r"(?P<verb>pass(?:es)?|gets? past this failure)"
_SMALLEST = "the smallest batch passes"

FORMS: tuple[Form, ...] = (
    (
        rf"(?P<cells>{CELLS})(?: and (?P<more>[\d,]+) more)? fails?(?: as (?P<bad>{VALUE}))?, "
        rf"and {_VERB} (?:as (?P<good>{VALUE})|with other values)",
        _repaired,
    ),
    (rf"along {AXIS}, (?P<long>\d+) fails, (?P<short>\d+) {_VERB}", _at_length),
    (rf"without rows? (?P<rows>\d+(?: and \d+)*), the batch {_VERB}", _without_rows),
    (
        rf"{_SMALLEST} once (?:(?P<cells>{CELLS})|each bad value of (?P<path>{PATH})) "
        "is (?:in range|changed)",
        _changed,
    ),
    (rf"{_SMALLEST} with (?P<short>\d+) along {AXIS}", _shorter),
    (rf"{_SMALLEST} at index (?P<good>\d+) of {AXIS}", _moved),
    ("with finite weights, the same batch.*", lambda _: False),
)
