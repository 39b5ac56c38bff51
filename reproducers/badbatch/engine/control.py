"""Varies the smallest batch in length and place, to find a control: a near one that passes."""

from collections.abc import Iterator
from itertools import islice

from badbatch.batch.cut import Plan
from badbatch.engine.diagnosis.claims import Control
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.search.kept import Kept

MAX_NEIGHBOURS = 10


def nearest_passing(shrunk: Shrunk, trials: Trials) -> Control | None:
    if found := shorter(shrunk, trials):
        return found[2]
    tried = islice(neighbours(shrunk), MAX_NEIGHBOURS)
    return next((each for each in tried if trials.passes(each.plan)), None)


def shorter(shrunk: Shrunk, trials: Trials) -> tuple[int, int, Control] | None:
    """Returns an axis, and the greatest length along it at which the search saw the step pass."""
    best, layout = shrunk.best, shrunk.layout
    for candidate in sorted(shrunk.passing, key=layout.elements, reverse=True):
        changed = [axis for axis, kept in enumerate(candidate) if kept != best[axis]]
        if len(changed) == 1 and candidate[changed[0]] & best[changed[0]] == candidate[changed[0]]:
            axis, length = changed[0], len(candidate[changed[0]])
            text = f"the smallest batch passes with {length} along {layout.axes[axis].name}"
            control = Control(layout.plan(candidate), text)
            return (axis, length, control) if trials.passes(control.plan) else None
    return None


def doubled(shrunk: Shrunk) -> Iterator[Plan]:
    """Yields the smallest batch with each axis in turn twice as long as in the whole batch."""
    for number, axis in enumerate(shrunk.layout.axes):
        if shrunk.layout.can_repeat(number):
            yield shrunk.plan_with(number, Kept.of([*range(axis.size)] * 2))


def neighbours(shrunk: Shrunk) -> Iterator[Control]:
    """Yields the smallest batch, moved along each axis to the indices just before or after it."""
    best, layout = shrunk.best, shrunk.layout
    for direction in (-1, 1):
        for axis, kept in enumerate(best):
            if not kept:
                continue
            shift = direction * (kept[len(kept) - 1] + 1 - kept[0])
            if kept[0] + shift >= 0 and kept[len(kept) - 1] + shift < layout.axes[axis].size:
                moved = Kept(tuple((start + shift, stop + shift) for start, stop in kept.spans))
                text = f"the smallest batch passes at index {moved[0]} of {layout.axes[axis].name}"
                candidate = layout.settle((*best[:axis], moved, *best[axis + 1 :]))
                yield Control(layout.plan(candidate), text)
