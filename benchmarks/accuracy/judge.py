"""Judges a result by the planted truth and by runs in plain PyTorch."""

from collections.abc import Iterator, Set
from dataclasses import dataclass

from badbatch.contract.report import Report
from benchmarks.accuracy import causes, controls, cuts, likely_fixes, plain
from benchmarks.accuracy.draw import Draw
from benchmarks.accuracy.faults import real_cells
from benchmarks.accuracy.result import Result
from benchmarks.accuracy.smallest import droppable, shows_the_fault, smallest
from benchmarks.accuracy.statement import Case, Statement, are_planted, statements
from benchmarks.accuracy.subject import GRAPHS, elements

MARKS = ("place", "value", "row", "size", "valid", "fix")
SLACK = 1.02  # where axes trade off, two smallest batches can differ a little in size


@dataclass(frozen=True)
class Verdict:
    missed: dict[str, str]
    """Those of `MARKS` that the result got wrong, each with what it has instead."""
    statements: tuple[Statement, ...] = ()
    has_wrong_fix: bool = False
    """One is offered that does not fit how the fault came about."""

    @property
    def false(self) -> list[Statement]:
        return [each for each in self.statements if each.holds is False]

    @property
    def unjudged(self) -> list[Statement]:
        return [each for each in self.statements if each.holds is None]

    @property
    def complaints(self) -> list[str]:
        return [
            *(f"wrong {mark}: {detail}" for mark, detail in self.missed.items()),
            *(f"false {each.field}: {each.text}" for each in self.false),
            *(f"unjudged {each.field}: {each.text}" for each in self.unjudged),
        ]


def judge(draw: Draw, result: Result) -> Verdict:
    case = Case(draw, result)
    kind = result.report.fix_kind
    is_wrong = kind is not None and draw.fault.remedies.isdisjoint(kind.split(" or "))
    return Verdict(dict(_misses(case)), tuple(_statements(case)), is_wrong)


def fix_complaint(report: Report, remedies: Set[str]) -> str | None:
    """Returns None for a fix that was tried, and is right."""
    is_tried = report.fix_tested or report.fix_falls_short
    is_right = report.fix_kind and not remedies.isdisjoint(report.fix_kind.split(" or "))
    return None if is_tried and is_right else f"{report.fix_kind}, and not {' or '.join(remedies)}"


def _misses(case: Case) -> Iterator[tuple[str, str]]:
    draw, report = case.draw, case.result.report
    place = report.failure.module if report.failure else None
    if place != draw.error.site.module:
        yield "place", repr(place)
    if not _names_the_value(case):
        yield "value", report.cause
    if (rows := report.offenders.rows if report.offenders else []) != draw.rows:
        yield "row", str(rows)
    size, least = elements(case.result.smallest), elements(smallest(draw))
    if size > least * SLACK:
        yield "size", f"{size} elements, and {least} suffice"
    if flaw := _why_invalid(case):
        yield "valid", flaw
    if complaint := fix_complaint(report, draw.fault.remedies):
        yield "fix", complaint


def _names_the_value(case: Case) -> bool:
    claim = case.result.report.claim
    if claim is None or case.draw.kind == "length":
        return claim is not None and claim.source == "length"
    return any(are_planted(case, f"{each.path}{each.at}") for each in claim.values)


def _why_invalid(case: Case) -> str | None:
    draw, batch = case.draw, case.result.smallest
    if not shows_the_fault(draw, batch):
        errors = (plain.run(draw.subject, each) for each in (batch, draw.fault.fix(batch)))
        return "it gives {}, and after the fix {}".format(*(x and x.message for x in errors))
    if any(len(cuts.sizes(draw.subject, batch, axis)) > 1 for axis in "blt"):
        return "tensors that belong together were cut apart"
    # The padding of a healthy row can fail as a masked or an overlong row does.
    path = next(iter(draw.fault.planted))
    is_graph = path.startswith(GRAPHS)
    rows = f"{GRAPHS}:0" if is_graph else f"{path}:{draw.subject.axes.get(path, 'b').index('b')}"
    for axis in case.result.report.axes:
        if rows in axis.dims and not any(a <= row < b for a, b in axis.kept for row in draw.rows):
            return f"it keeps the rows {axis.kept}, which are healthy"
    return None


def _statements(case: Case) -> Iterator[Statement]:
    draw, report = case.draw, case.result.report
    yield from statements("cause", report.cause, causes.forms(case), case)
    yield from statements("control", report.control or "", controls.FORMS, case)
    yield from statements("likely_fix", report.likely_fix or "", likely_fixes.FORMS, case)
    yield from _offenders(case)
    if report.fix_tested or report.fix_falls_short:  # no fix of the first fault cures a second
        is_true = report.fix_tested == (draw.fault.second is None)
        yield Statement("fix_tested", report.fix_falls_short or "the step then passes", is_true)
    if report.evidence:
        fails = draw.error.is_like(plain.run(draw.subject, case.result.smallest))
        yield Statement("evidence", report.evidence, fails == (report.evidence == "observed"))
    if report.minimal:
        spare = droppable(draw, case.result.smallest)
        yield Statement("minimal", f"{spare[0]} can go" if spare else "minimal", not spare)


def _offenders(case: Case) -> Iterator[Statement]:
    offenders, draw = case.result.report.offenders, case.draw
    if offenders is None:
        return
    if offenders.rows:
        yield Statement("offenders", f"rows {offenders.rows}", {*offenders.rows} <= {*draw.rows})
    if cells := [f"{path}{at}" for path, at in offenders.cells]:
        innocent = [each for each in cells if not are_planted(case, each)]
        yield Statement("offenders", f"cells {(innocent or cells)[:4]}", not innocent)
    yield Statement("offenders", f"count {offenders.count}", offenders.count in _counts(case))


def _counts(case: Case) -> set[int]:
    """Returns the numbers of planted cells, and of values that the failing operator refuses."""
    planted = [int(cells.sum()) for cells in case.draw.fault.planted.values()]
    counts = {*planted, sum(planted)}
    low, high = causes.real_limit(case)
    if case.draw.kind in ("length", "NaN", "masked row") and case.trace.raising:
        for tensor in case.trace.raising.tensors:
            if tensor.is_floating_point() != (case.draw.kind == "length"):
                counts.add(int((~((tensor >= low) & (tensor <= high))).sum()))
    if case.draw.kind == "length":  # the real positions that lie past the limit
        real = real_cells(case.draw.subject, case.draw.subject.mask)
        counts.add(int((real.sum(1) - case.draw.fault.valid[1] - 1).clamp(min=0).sum()))
    return counts - {0}
