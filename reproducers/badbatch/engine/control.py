"""Varies the smallest batch in length and place, to find a control: a near one that passes."""

from collections.abc import Iterator
from itertools import islice

from badbatch.batch.cut import Plan
from badbatch.engine.diagnosis.claims import Control
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.search.kept import Kept

MAX_NEIGHBOURS = 10
MAX_ROWS = 2  # one at fault, and one that a batch norm needs beside it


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
            text = f"along {layout.axes[axis].name}, {len(best[axis])} fails, {length} passes"
            control = Control(layout.plan(candidate), text)
            return (axis, length, control) if trials.passes(control.plan) else None
    return None


def needed_rows(shrunk: Shrunk, trials: Trials) -> tuple[int, ...]:
    """Returns the kept rows without which the whole batch passes, where others can go freely."""
    layout, axis = shrunk.layout, shrunk.layout.batch_axis
    if axis is None or shrunk.needs_seed or shrunk.rate < 1 or len(shrunk.best[axis]) > MAX_ROWS:
        return ()
    rows, kept = range(layout.axes[axis].size), shrunk.best[axis]

    def without(row: int) -> Plan:
        whole = [Kept.first(each.size) for each in layout.axes]
        whole[axis] = Kept.of([each for each in rows if each != row])
        return layout.plan(layout.settle(tuple(whole)))

    other = next((row for row in rows if row not in kept), None)
    if other is None or not trials.fails(without(other), patient=True):
        return ()
    return tuple(row for row in kept if trials.passes(without(row), patient=True))


def doubled(shrunk: Shrunk) -> Iterator[Plan]:
    """Yields the smallest batch with each axis in turn twice as long as in the whole batch."""
    best, layout = shrunk.best, shrunk.layout
    for number, axis in enumerate(layout.axes):
        if not (axis.dependents or layout.has_items_of(number)):  # those cannot be repeated
            twice = Kept.of([*range(axis.size)] * 2)
            yield layout.plan((*best[:number], twice, *best[number + 1 :]))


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
                text = f"along {layout.axes[axis].name}, index {kept[0]} fails, {moved[0]} passes"
                yield Control(
                    layout.plan(layout.settle((*best[:axis], moved, *best[axis + 1 :]))), text
                )
