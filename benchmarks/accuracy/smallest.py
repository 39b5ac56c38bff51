"""Builds a small failing batch from the planted truth, to measure a result's size against."""

from collections.abc import Iterator

from benchmarks.accuracy import cuts, plain
from benchmarks.accuracy.draw import Draw
from benchmarks.accuracy.subject import Batch, graphs_in


def shows_the_fault(draw: Draw, batch: Batch) -> bool:
    """Whether a cut batch fails as the whole one does, and passes after the real fix."""
    fails = draw.error.is_like(plain.run(draw.subject, batch))
    return fails and plain.run(draw.subject, draw.fault.fix(batch)) is None


def smallest(draw: Draw) -> Batch:
    """Keeps the narrowest window around the fault on each axis, then drops what else can go."""
    batch = draw.fault.batch
    for axis, place in _place(draw).items():
        size = len(graphs_in(batch)) or max(cuts.sizes(draw.subject, batch, axis))
        windows = (cuts.keep(draw.subject, batch, axis, each) for each in _windows(place, size))
        batch = next((each for each in windows if shows_the_fault(draw, each)), batch)
    while smaller := droppable(draw, batch):
        batch = smaller[1]
    return batch


def droppable(draw: Draw, batch: Batch) -> tuple[str, Batch] | None:
    """Returns an index that can go while the fault still shows, and the batch without it."""
    return next(
        (x for x in cuts.one_less(draw.subject, batch) if shows_the_fault(draw, x[1])), None
    )


def _place(draw: Draw) -> dict[str, int]:
    path, cells = next(iter(draw.fault.planted.items()))
    at = dict(zip(draw.subject.axes.get(path, ""), cells.nonzero()[0].tolist(), strict=False))
    others = (axis for axis in cuts.AXES if any(axis in x for x in draw.subject.axes.values()))
    return {"b": draw.rows[0]} | {axis: at.get(axis, 0) for axis in others if axis != "b"}


def _windows(place: int, size: int) -> Iterator[range]:
    for width in range(1, size):
        for start in {min(place, size - width), max(0, place - width + 1)}:
            yield range(start, start + width)
