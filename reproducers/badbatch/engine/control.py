"""Finds the nearest input that passes. It shows that the result fails for the reason given."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from badbatch.axes.cut import Plan
from badbatch.diagnosis.facts import cell_text
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.guards.violation import POSITIVE, number
from badbatch.search.kept import Kept

MAX_TRIES = 12


@dataclass(frozen=True)
class Control:
    plan: Plan
    text: str
    is_shorter: bool = False


def find_control(shrunk: Shrunk, trials: Trials) -> Control | None:
    nearby = (*_with_valid_value(shrunk), *_shorter(shrunk), *_neighbours(shrunk))
    tried = islice(nearby, MAX_TRIES)
    return next((x for x in tried if trials.passes(x.plan)), None)


def _with_valid_value(shrunk: Shrunk) -> Iterator[Control]:
    plan, nan_origin = shrunk.plan, shrunk.outcome.nan_origin
    violations = [each for each in shrunk.target.violations_in(shrunk.outcome) if each.verbatim]
    if nan_origin and nan_origin.cell:
        text = f"{cell_text(nan_origin.cell)} fails as {nan_origin.what}, and passes as 0"
        yield Control(replace(plan, edits={nan_origin.cell: 0}), text)
    elif violations and violations[0].violation.valid != POSITIVE:
        violation, cell = violations[0].violation, violations[0].cells[0]
        low, high = violation.valid
        valid = high if violation.value > high else low
        edits = {cell: valid for traced in violations for cell in traced.cells}
        text = (
            f"{cell_text(cell)} fails as {number(violation.value)}, and passes as {number(valid)}"
        )
        yield Control(replace(plan, edits=edits), text)


def _shorter(shrunk: Shrunk) -> Iterator[Control]:
    best, layout = shrunk.best, shrunk.layout
    for candidate in sorted(shrunk.passing, key=layout.elements, reverse=True):
        changed = [axis for axis, kept in enumerate(candidate) if kept != best[axis]]
        if len(changed) == 1 and candidate[changed[0]] & best[changed[0]] == candidate[changed[0]]:
            axis = changed[0]
            sizes = f"{len(best[axis])} fails, {len(candidate[axis])} passes"
            yield Control(layout.plan(candidate), f"along {layout.axes[axis].name}, {sizes}", True)
            return


def _neighbours(shrunk: Shrunk) -> Iterator[Control]:
    best, layout = shrunk.best, shrunk.layout
    for step in (-1, 1):
        for axis, kept in enumerate(best):
            if not kept:
                continue
            shift = step * (kept[len(kept) - 1] + 1 - kept[0])
            if kept[0] + shift >= 0 and kept[len(kept) - 1] + shift < layout.axes[axis].size:
                moved = Kept(tuple((start + shift, stop + shift) for start, stop in kept.spans))
                text = f"along {layout.axes[axis].name}, index {kept[0]} fails, {moved[0]} passes"
                yield Control(
                    layout.plan(layout.settle((*best[:axis], moved, *best[axis + 1 :]))), text
                )
