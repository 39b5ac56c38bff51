"""Tells which axis counts the samples of a batch.

A probe shows that dimensions are cut together, but not which of them counts samples. That is read
from the batch: lengths, offsets, labels and padding all have one entry or one run per sample.
Without such evidence the outermost axis is taken, as is the convention. A wrong row sends the user
to the wrong sample, so the answer is None where readings conflict.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from badbatch.batch.dependent_fields import DIVIDERS, integers
from badbatch.batch.graphs import edge_lists
from badbatch.batch.padding import is_mask, is_padded
from badbatch.batch.structure import Structure
from badbatch.batch.tree import Node


def find(structure: Structure) -> int | None:
    """Returns the batch axis. The first kind of evidence that names an axis decides."""
    names = [axis.name for axis in structure.axes]
    if "batch" in names:
        return names.index("batch")
    if has_one_row(structure):
        return None
    possible = set(range(len(structure.axes))) - set(_never_samples(structure))
    for evidence in (_described_rows, _labelled, _sequence_first, _outermost):
        if votes := Counter(n for n in evidence(structure) if n in possible).most_common(2):
            is_tie = len(votes) == 2 and votes[0][1] == votes[1][1]
            if not is_tie:
                return votes[0][0]
            possible &= set(evidence(structure))
    return None


def is_guessed(structure: Structure, number: int) -> bool:
    """Whether only the convention speaks for this batch axis, and the batch has others."""
    evidence = (_described_rows, _labelled, _padded_rows, _listed)
    return len(structure.axes) > 1 and not any(number in each(structure) for each in evidence)


def has_one_row(structure: Structure) -> bool:
    """Whether the batch is a single sample, whose batch dimension has size 1 and is no axis."""
    leaves = _data_leaves(structure)
    sized = [leaf for leaf in leaves if np.prod(leaf.shape) > 1]
    targets = [leaf for leaf in leaves if leaf.is_target]
    if not sized:
        return bool(leaves)
    if any(is_single(structure, leaf) for leaf in targets):
        return all(is_single(structure, leaf) for leaf in targets)
    first = sized[0]
    if not is_single(structure, first):
        return False
    if first.within and first.path == f"{first.within[0][0]}[0]" and first.is_array:
        return False  # `[x]` is also how a loader wraps a whole batch
    # Position ids of `[1, length]` are shared by all the rows of `[rows, length]`.
    return not any(
        len(other.shape) > 1 and other.shape[0] > 1 and other.shape[1:2] == first.shape[1:2]
        for other in sized
        if not other.within and not first.within and other.shape[0] != other.shape[-1]
    )


def _never_samples(structure: Structure) -> Iterator[int | None]:
    """Yields the axes of flat items, graphs, characters, sets, ragged parts and lookup tables."""
    graphs = list(edge_lists(structure))
    yield from (number for graph in graphs for number in (graph.nodes, graph.edges))
    yield from (structure.axis_at((graph.path, 1 - graph.dim)) for graph in graphs)
    yield from (each.flat for each in structure.segments)
    for number, axis in enumerate(structure.axes):
        pointers = [
            each
            for each in axis.dependents
            if each.kind == "positions" and structure.axis_at((each.path, 0)) != number
        ]
        for each in pointers:
            # Items that each point to an image may be its boxes, or samples that share it.
            if each.target[1] == 0 and len(structure.nodes[each.target[0]].shape) > 3:
                yield structure.axis_at((each.path, 0))
        nodes = [structure.nodes[dim.paths[0]] for dim in axis.dims]
        is_indexed = pointers or any(each.kind in DIVIDERS for each in axis.dependents)
        is_text = any(isinstance(node.value, str | bytes) for node in nodes)
        is_set = all(node.is_set for node in nodes)
        if is_indexed or is_text or is_set or any(dim.ragged for dim in axis.dims):
            yield number


def _described_rows(structure: Structure) -> Iterator[int | None]:
    """Yields the axes that have a length, or a run of flat items, for each index."""
    yield from (x.rows for x in structure.segments if not structure.nodes[x.dependent.path].within)
    for number, axis in enumerate(structure.axes):
        for dependent in axis.dependents:
            leaf = structure.nodes[dependent.path]
            is_vector = dependent.kind == "lengths" and len(leaf.shape) == 1 and not leaf.within
            if is_vector and (own := structure.axis_at((leaf.path, 0))) != number:
                yield own


def _labelled(structure: Structure) -> Iterator[int | None]:
    """Yields the axes along which the targets are a vector, and the inputs also run."""
    for leaf in _data_leaves(structure):
        number = leading_axis(structure, leaf)
        if leaf.is_target and len(leaf.shape) == 1 and number is not None:
            others = (structure.nodes[dim.paths[0]] for dim in structure.axes[number].dims)
            if not all(other.is_target for other in others):
                yield number


def _sequence_first(structure: Structure) -> Iterator[int | None]:
    """Yields the second axis of the first input, if the batch shows it to be `[length, batch]`."""
    leaves = [leaf for leaf in _data_leaves(structure) if not leaf.within]
    matrices = (leaf for leaf in leaves if len(leaf.shape) > 1 and leaf.shape[0] > 1)
    first = next((leaf for leaf in matrices if not is_mask(leaf)), None)
    if first is None or len(first.shape) > 3:
        return
    outer, inner = structure.axis_at((first.path, 0)), structure.axis_at((first.path, 1))
    if inner is None or inner == outer:
        return

    def axes_of(leaf: Node) -> list[int | None]:
        return [structure.axis_at((leaf.path, dim)) for dim in range(min(2, len(leaf.shape)))]

    def shows_it(leaf: Node) -> bool:
        axes = axes_of(leaf)
        if axes == [inner]:  # labels, unless they ascend as positions do
            values = integers(leaf)
            return values is not None and not is_mask(leaf) and bool(np.diff(values).min() < 0)
        if axes == [inner, outer]:  # the `[batch, length]` padding mask of `nn.Transformer`
            return len(leaf.shape) == 2 and is_mask(leaf)
        if axes == [outer, inner]:
            return is_padded(leaf, 1, 0) and not is_padded(leaf, 0, 1)
        # A second sequence of another length. Two matrices may share their features instead.
        is_sequence = len(leaf.shape) == 3 or integers(leaf) is not None
        is_other = axes[0] not in (None, inner) and leaf.shape[0] != first.shape[0]
        return axes[1:] == [inner] and is_other and is_sequence

    if any(map(shows_it, leaves)) and not any(axes_of(leaf) == [outer] for leaf in leaves):
        yield inner


def _padded_rows(structure: Structure) -> Iterator[int | None]:
    """Yields the leading axis of each image, and of each matrix that is padded row by row."""
    for leaf in _data_leaves(structure):
        is_matrix = leaf.is_array and len(leaf.shape) > 1
        if is_matrix and (len(leaf.shape) > 3 or is_padded(leaf, 0, 1)):
            yield leading_axis(structure, leaf)


def _listed(structure: Structure) -> Iterator[int | None]:
    """Yields the axes along the outermost lists and frames."""
    for number, axis in enumerate(structure.axes):
        nodes = (structure.nodes.get(dim.label) for dim in axis.dims)
        if any(x and (x.is_list or x.is_frame) and not x.within for x in nodes):
            yield number


def _outermost(structure: Structure) -> Iterator[int | None]:
    """Yields the leading axis of each leaf, except those that lie inside another leaf's rows."""
    leaves = _data_leaves(structure)
    if _may_be_one_image(leaves):
        return
    leading = {leaf.path: leading_axis(structure, leaf) for leaf in leaves}
    inner: set[int | None] = set()
    seen: set[int | None] = set()
    for leaf in leaves:
        own = {structure.axis_at((leaf.path, dim)) for dim in range(len(leaf.shape))}
        # A recurrent state of `[layers, batch, width]` does not make the batch an inner axis.
        inner |= own - {leading[leaf.path]} - (seen if leading[leaf.path] is None else set())
        seen |= own
    yield from (number for number in leading.values() if number not in inner)


def _may_be_one_image(leaves: list[Node]) -> bool:
    """Whether the largest leaf is `[1, channels, height, width]`, as beside a table of boxes."""
    largest = max(leaves, key=lambda leaf: int(np.prod(leaf.shape)), default=None)
    if largest is None or largest.within or len(largest.shape) < 4:
        return False
    return largest.shape[0] == 1 and not is_mask(largest)


def leading_axis(structure: Structure, leaf: Node) -> int | None:
    """Returns the axis of the outermost list around a leaf that is cut, or of its dimension 0."""
    places = [*((outer, 0) for outer, _ in leaf.within), (leaf.path, 0)]
    return next((structure.axis_at(place) for place in places if place in structure.owners), None)


def _data_leaves(structure: Structure) -> list[Node]:
    """Returns the arrays that have a dimension, and the other leaves that lie along an axis."""
    return [
        leaf
        for leaf in structure.root.leaves()
        if (leaf.is_array and leaf.shape) or leading_axis(structure, leaf) is not None
    ]


def is_single(structure: Structure, leaf: Node) -> bool:
    """Whether the outermost list around a leaf, or else its dimension 0, has size 1."""
    outermost = structure.nodes[leaf.within[0][0]] if leaf.within else leaf
    if leaf.within and leaf.is_target and leaf.path == f"{outermost.path}[0]":
        return outermost.shape == (1,) and leaf.shape[:1] == (1,)
    return outermost.shape[:1] == (1,)
