"""Turns the place where a run failed into indices along the batch's axes."""

from itertools import permutations

from badbatch.batch.layout import Layout
from badbatch.replay.outcome import Outcome
from badbatch.search.search import Candidate


def hints(outcome: Outcome, layout: Layout, kept: Candidate) -> tuple[dict[int, int], bool]:
    """Returns indices by axis, and whether they are certain. `outcome` is of the cut to `kept`."""
    traced, nan_origin = outcome.traced, outcome.nan_origin
    if nan_origin and nan_origin.cell:
        return layout.indices_at(nan_origin.cell), True
    if nan_origin and not nan_origin.weight:
        return _projected(nan_origin.shape, nan_origin.coordinates, kept), False
    if traced is None or traced.violation.coordinates is None:
        return {}, False
    if not (cells := traced.cells or traced.lookalikes):
        return _projected(traced.shape, traced.violation.coordinates, kept), False
    found = layout.indices_at(cells[0])
    # An axis of the same size in another tensor is best kept at the same index.
    leaf_axes = {layout.axes[number].size: index for number, index in found.items()}
    twins = {
        number: leaf_axes[axis.size]
        for number, axis in enumerate(layout.axes)
        if axis.size in leaf_axes and layout.floor(number)
    }
    return twins | found, traced.verbatim or (not traced.cells and len(cells) == 1)


def _projected(shape: tuple[int, ...], at: tuple[int, ...], kept: Candidate) -> dict[int, int]:
    """Guesses by size which axes the dimensions of a tensor inside the model are."""
    positions: dict[int, int] = {}
    for size, index in zip(shape, at, strict=True):
        free = {n: len(each) for n, each in enumerate(kept) if n not in positions and len(each) > 1}
        same = next((number for number in free if free[number] == size), None)
        folded = next(((a, b) for a, b in permutations(free, 2) if free[a] * free[b] == size), None)
        if same is not None:
            positions[same] = index
        elif folded:
            positions[folded[0]], positions[folded[1]] = divmod(index, free[folded[1]])
        elif not positions and 0 in free and size % free[0] == 0:  # rows times heads
            positions[0] = index // (size // free[0])
    return {number: kept[number][position] for number, position in positions.items()}
