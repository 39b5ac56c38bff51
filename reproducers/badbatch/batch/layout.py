"""Holds the axes of a batch, and converts a candidate of the search into a plan for a cut."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from badbatch.batch import batch_axis, graphs
from badbatch.batch.axis import Axis
from badbatch.batch.cut import Plan, count_elements
from badbatch.batch.structure import Structure
from badbatch.batch.tree import Node, Place
from badbatch.contract.report import KeptAxis
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate


@dataclass(frozen=True)
class Layout(Structure):
    """A structure, with what its axes stand for: samples, or the nodes and edges of a graph."""

    @classmethod
    def of(cls, root: Node) -> "Layout":
        return cls(root, (), {node.path: node for node in root.walk()})

    def plus(self, *axes: Axis) -> "Layout":
        return replace(self, axes=self.axes + axes)

    @cached_property
    def graphs(self) -> list[graphs.EdgeList]:
        return list(graphs.edge_lists(self))

    @cached_property
    def has_one_row(self) -> bool:
        return batch_axis.has_one_row(self)

    @cached_property
    def batch_axis(self) -> int | None:
        """The axis that counts samples. None if there is one sample, or it cannot be told."""
        return batch_axis.find(self)

    def floor(self, number: int) -> int:
        """Returns the fewest indices that an axis may keep: 0 for items and edges, else 1."""
        if any(dependent.kind == "positions" for dependent in self.axes[number].dependents):
            return 1  # valid positions need an index to point to
        flat = any(each.flat == number for each in self.segments)
        is_edges = any(graph.edges == number for graph in self.graphs)
        return 0 if flat or is_edges or any(dim.ragged for dim in self.axes[number].dims) else 1

    def settle(self, candidate: Candidate) -> Candidate:
        """Returns the candidate without the flat items and the edges that lose their owner."""
        settled = list(candidate)
        for each in self.segments:
            settled[each.flat] &= each.items_of(settled[each.rows])
        for graph in self.graphs:
            # Moved to another node instead, they would pile up there and make a fault of their own.
            if graph.edges is not None and graph.nodes is not None:
                settled[graph.edges] &= graphs.edges_among(self, graph, settled[graph.nodes])
        return tuple(settled)

    def whole(self, cuts: Mapping[int, Kept]) -> Candidate:
        """Returns the candidate that keeps everything, but for these `cuts` by axis."""
        full = (Kept.first(axis.size) for axis in self.axes)
        kept = tuple(cuts.get(number, each) for number, each in enumerate(full))
        # An axis that repeats indices has lost nothing.
        is_grown = any(len(each) > axis.size for each, axis in zip(kept, self.axes, strict=True))
        return kept if is_grown else self.settle(kept)

    def plan(self, candidate: Candidate) -> Plan:
        kept: dict[Place, Kept] = {}
        dependents = []
        for axis, indices in zip(self.axes, candidate, strict=False):
            if indices != Kept.first(axis.size):
                kept |= {place: dim.entries(indices) for dim in axis.dims for place in dim.places}
                dependents += [(x, self.owners[x.target][1].size) for x in axis.dependents]
        return Plan(kept, tuple(dependents))

    def elements(self, candidate: Candidate) -> int:
        return count_elements(self.root, self.plan(candidate))

    def is_alive(self, path: str, plan: Plan) -> bool:
        """Whether a node survives the cut: `plan` keeps each list item that contains it."""
        return all(i in plan.along(self.nodes[outer], 0) for outer, i in self.nodes[path].within)

    def describe(self, candidate: Candidate) -> Iterator[KeptAxis]:
        """Yields the axes as the report lists them. A flat axis is listed once per kept row."""
        plan = self.plan(candidate)
        # Row numbers in a column, and running totals, are read against the whole flat tensor.
        by_row = (
            x for x in self.segments if x.dependent.column is None and x.dependent.kind != "ends"
        )
        flats = {each.flat: each for each in by_row}
        for number, (axis, kept) in enumerate(zip(self.axes, candidate, strict=False)):
            dims = [str(x) for x in axis.dims if any(self.is_alive(p, plan) for p in x.paths)]
            if number in flats:
                for row in candidate[flats[number].rows]:
                    items = flats[number].items_of(Kept.of([row]))
                    inside = (kept & items).spans
                    spans = Kept.joining((items.rank(a), items.rank(b)) for a, b in inside).spans
                    name = f"{axis.name} of row {row}"  # the web page matches this wording
                    yield KeptAxis(name=name, dims=dims, size=len(items), kept=list(spans))
            elif dims:
                yield KeptAxis(name=axis.name, dims=dims, size=axis.size, kept=list(kept.spans))
