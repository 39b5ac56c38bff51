"""Tells which axes of a batch run along the nodes and the edges of a graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from badbatch.batch.dependent_fields import indices_of, integers
from badbatch.batch.structure import Structure
from badbatch.batch.tree import Node
from badbatch.search.kept import Kept


@dataclass(frozen=True)
class EdgeList:
    """An integer leaf of shape `[2, edges]` or `[edges, 2]` that holds the numbers of nodes."""

    path: str
    dim: int  # the dimension that runs along the edges
    edges: int | None  # the number of that axis
    nodes: int | None  # the number of the axis that its values index


def edge_lists(structure: Structure) -> Iterator[EdgeList]:
    """Yields the pairs that index another tensor's rows, or that are named for edges."""
    indexed = {
        dependent.path: number
        for number, axis in enumerate(structure.axes)
        for dependent in axis.dependents
        if dependent.kind == "positions" and dependent.target[1] == 0
    }
    for leaf in structure.root.leaves():
        is_pairs = len(leaf.shape) == 2 and 2 in leaf.shape
        if not is_pairs or not (leaf.path in indexed or "edge" in leaf.name.lower()):
            continue
        dim = 1 if leaf.shape[0] == 2 else 0
        edges, nodes = structure.axis_at((leaf.path, dim)), indexed.get(leaf.path)
        if (edges is None or edges != nodes) and integers(leaf) is not None:
            nodes = _smallest_that_fits(structure, leaf, edges) if nodes is None else nodes
            yield EdgeList(leaf.path, dim, edges, nodes)


def edges_among(structure: Structure, graph: EdgeList, nodes: Kept) -> Kept:
    """Returns the edges that keep both ends. An end that is out of range belongs to no node."""
    assert graph.nodes is not None
    ends, size = integers(structure.nodes[graph.path]), structure.axes[graph.nodes].size
    assert ends is not None
    stays = (np.isin(ends, indices_of(nodes)) | (ends < 0) | (ends >= size)).all(1 - graph.dim)
    bounds = np.flatnonzero(np.diff(stays, prepend=False, append=False)).tolist()
    return Kept.joining(zip(bounds[::2], bounds[1::2], strict=True))


def _smallest_that_fits(structure: Structure, pairs: Node, edges: int | None) -> int | None:
    """Returns the shortest leading axis beside `pairs` that nearly all of its values index."""
    values = integers(pairs)
    assert values is not None
    fitting = [
        number
        for number, axis in enumerate(structure.axes)
        if number != edges and np.mean(values < axis.size) > 0.9
        for dim in axis.dims
        if dim.dim == 0 and structure.nodes[dim.paths[0]].within == pairs.within
    ]
    return min(fitting, key=lambda number: structure.axes[number].size, default=None)
