"""Cuts a batch along the axes that its builder declared, or by graphs, nodes and edges."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.accuracy.subject import TARGETS, Batch, Subject, graphs_in, of_graphs

AXES = "blthw"


def sizes(subject: Subject, batch: Batch, axis: str) -> set[int]:
    """Returns the sizes that the tensors have along an axis: one, unless they were cut apart."""
    return {batch[path].shape[dims.index(axis)] for path, dims in _having(subject, axis)}


def keep(subject: Subject, batch: Batch, axis: str, indices: Sequence[int]) -> Batch:
    index = torch.tensor(list(indices), dtype=torch.long)
    if graphs := graphs_in(batch):
        return of_graphs([graphs[row] for row in indices], batch[TARGETS][index])
    cut = {p: batch[p].index_select(dims.index(axis), index) for p, dims in _having(subject, axis)}
    return batch | cut


def without(subject: Subject, batch: Batch, rows: Iterable[int]) -> Batch:
    count = len(graphs_in(batch)) or max(sizes(subject, batch, "b"))
    return keep(subject, batch, "b", sorted(set(range(count)).difference(rows)))


def truncated(subject: Subject, batch: Batch, length: int) -> Batch:
    return keep(subject, batch, "l", range(min(length, *sizes(subject, batch, "l"))))


def in_rows(subject: Subject, path: str, rows: Tensor) -> Tensor:
    """Returns True at the cells of a tensor that lie in the flagged rows."""
    shape = [-1 if axis == "b" else 1 for axis in subject.axes[path]]
    return rows.reshape(shape).expand_as(subject.batch[path])


def one_less(subject: Subject, batch: Batch) -> Iterator[tuple[str, Batch]]:
    """Yields each batch that lacks one index, with what it lacks. Only edges may run out."""
    if graphs_in(batch):
        yield from _one_less_of_graphs(subject, batch)
    for axis in AXES:
        found = sizes(subject, batch, axis)
        size = found.pop() if len(found) == 1 else 0
        for index in range(size if size > 1 else 0):
            rest = [each for each in range(size) if each != index]
            yield f"index {index} of axis {axis}", keep(subject, batch, axis, rest)


def _having(subject: Subject, axis: str) -> list[tuple[str, str]]:
    return [(path, dims) for path, dims in subject.axes.items() if axis in dims]


def _one_less_of_graphs(subject: Subject, batch: Batch) -> Iterator[tuple[str, Batch]]:
    graphs = graphs_in(batch)
    for row, graph in enumerate(graphs):
        if len(graphs) > 1:
            rest = [each for each in range(len(graphs)) if each != row]
            yield f"graph {row}", keep(subject, batch, "b", rest)
        for what, smaller in _smaller_graphs(graph["x"], graph["edge_index"]):
            changed = [*graphs[:row], smaller, *graphs[row + 1 :]]
            yield f"{what} of graph {row}", of_graphs(changed, batch[TARGETS])


def _smaller_graphs(x: Tensor, edges: Tensor) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for node in range(len(x) if len(x) > 1 else 0):
        rest = edges[:, (edges != node).all(0)]
        # An end that is out of range stays as far out as it was.
        renumbered = rest - (rest > node).long()
        # A node whose loss would take the last edge with it is left to the edges' own turn.
        if rest.numel() or not edges.numel():
            yield f"node {node}", {"x": x[torch.arange(len(x)) != node], "edge_index": renumbered}
    count = edges.shape[1]
    for edge in range(count):
        yield f"edge {edge}", {"x": x, "edge_index": edges[:, torch.arange(count) != edge]}
