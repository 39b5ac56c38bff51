"""The forms of a report's `control`. Each is checked by running the batch that it describes."""

from benchmarks.accuracy import cuts
from benchmarks.accuracy.faults import replaced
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
    number,
    passes,
)


def _other_value(case: Case, cells: str, bad: str, good: str) -> bool:
    if not (all_hold(case, cells, bad) and are_planted(case, cells)):
        return False
    path = cells.rpartition("[")[0]
    return passes(case, replaced(case.result.smallest, [path], number(bad), number(good)))


def _in_range(case: Case, cells: str) -> bool:
    return are_planted(case, cells) and passes(case, case.draw.fault.fix(case.result.smallest))


def _other_values(case: Case, path: str) -> bool:
    fault = case.draw.fault
    return path in fault.planted and passes(case, fault.fix(case.result.smallest))


def _shorter(case: Case, axis: str, long: str, short: str) -> bool | None:
    subject, smallest = case.draw.subject, case.result.smallest
    if not (letter := axis_named(case, axis)):
        return None
    if cuts.sizes(subject, smallest, letter) != {int(long)} or passes(case, smallest):
        return False
    ends = range(int(short)), range(int(long) - int(short), int(long))
    return any(passes(case, cuts.keep(subject, smallest, letter, each)) for each in ends)


def _moved(case: Case, axis: str, bad: str, good: str) -> bool | None:
    batch = case.draw.fault.batch
    for each in case.result.report.axes:
        if not (letter := axis_named(case, each.name)):
            return None
        kept = [index for span in each.kept for index in range(*span)]
        if each.name == axis and kept[0] != int(bad):
            return False
        shift = int(good) - int(bad) if each.name == axis else 0
        batch = cuts.keep(case.draw.subject, batch, letter, [index + shift for index in kept])
    return passes(case, batch)


_FAILS = rf"(?P<cells>{CELLS}) fails as (?P<bad>{VALUE}), and "

FORMS: tuple[Form, ...] = (
    (rf"{_FAILS}passes as (?P<good>{VALUE})", _other_value),
    (rf"{_FAILS}the smallest batch passes with (?P<good>{VALUE}) there", _other_value),
    (rf"the smallest batch passes once (?P<cells>{CELLS}) is in range", _in_range),
    (rf"the smallest batch passes with other values in (?P<path>{PATH})", _other_values),
    (rf"along {AXIS}, (?P<long>\d+) fails, (?P<short>\d+) passes", _shorter),
    (rf"along {AXIS}, index (?P<bad>\d+) fails, (?P<good>\d+) passes", _moved),
    ("the same batch passes once the weights are finite", lambda _: False),
)
