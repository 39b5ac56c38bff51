"""Holds the axes of a batch, and converts a candidate of the search into a plan for a cut."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from badbatch.batch import cell_text, graphs, left_whole, padding, rows
from badbatch.batch.axis import Axis, Dim, Segments, segments_of
from badbatch.batch.cut import Cell, Plan, count_elements
from badbatch.batch.tree import Node, Place
from badbatch.contract.report import KeptAxis
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate


@dataclass(frozen=True)
class Layout:
    """A batch and its axes. An axis is known by its number, which is its index in `axes`."""

    root: Node
    axes: tuple[Axis, ...] = ()
    nodes: Mapping[str, Node] = field(default_factory=dict)

    @classmethod
    def of(cls, root: Node) -> "Layout":
        return cls(root, (), {node.path: node for node in root.walk()})

    def plus(self, *axes: Axis) -> "Layout":
        return replace(self, axes=self.axes + axes)

    @cached_property
    def owners(self) -> dict[Place, tuple[int, Dim]]:
        """For each dimension that is part of an axis, the number of that axis and its `Dim`."""
        return {
            place: (number, dim)
            for number, axis in enumerate(self.axes)
            for dim in axis.dims
            for place in dim.places
        }

    def parent_of(self, node: Node) -> Node | None:
        return self._parents.get(node.path)

    @cached_property
    def _parents(self) -> dict[str, Node]:
        return {x.path: node for node in self.nodes.values() for x in node.children.values()}

    def axis_at(self, place: Place) -> int | None:
        """Returns the number of the axis that a dimension is part of, if any."""
        return self.owners[place][0] if place in self.owners else None

    @cached_property
    def segments(self) -> list[Segments]:
        """How each flat axis is divided among the indices of another axis."""
        found = []
        for dependent in (each for axis in self.axes for each in axis.dependents):
            own, target = self.owners.get((dependent.path, 0)), self.owners[dependent.target]
            if own and own[0] != target[0] and dependent.kind in ("offsets", "counts", "rows"):
                values = dependent.values(self.nodes[dependent.path])
                found.append(segments_of(dependent, values, own, target))
        return found

    def has_items_of(self, number: int) -> bool:
        """Whether a flat axis is divided among the indices of the axis `number`."""
        return any(each.rows == number for each in self.segments)

    @cached_property
    def graphs(self) -> list[graphs.EdgeList]:
        return list(graphs.edge_lists(self))

    @cached_property
    def has_one_row(self) -> bool:
        return rows.has_one_row(self)

    @cached_property
    def batch_axis(self) -> int | None:
        """The axis that counts samples. None if there is one sample, or it cannot be told."""
        return rows.find_batch_axis(self)

    def indices_at(self, cell: Cell) -> dict[int, int]:
        """Returns a cell's index along each axis that it lies on, by the number of the axis."""
        path, coordinates = cell
        places = [((outer, 0), index) for outer, index in self.nodes[path].within]
        places += [((path, dim), index) for dim, index in enumerate(coordinates)]
        found: dict[int, int] = {}
        for place, index in places:
            if place in self.owners:
                number, dim = self.owners[place]
                found.setdefault(number, dim.index_of(index))
        for each in self.segments:
            if each.flat in found and (row := each.row_of(found[each.flat])) >= 0:
                found.setdefault(each.rows, row)
        return found

    def row_of(self, cell: Cell) -> int | None:
        """Returns the sample of the batch as given that a cell belongs to.

        None if it belongs to no sample, as in a lookup table, or if that cannot be told.
        """
        return rows.row_of(self, cell)

    def cell_text(self, cell: Cell) -> str:
        """Returns how to index a cell in the batch as given, with its row if the index is flat."""
        return cell_text.cell_text(self, cell)

    def real_lengths(self, axis: int) -> list[int] | None:
        """Returns each row's length along a padded axis, without the padding.

        None unless a lengths field, a mask or a constant filler shows the padding clearly.
        """
        return padding.real_lengths(self, axis)

    def left_whole(self, candidate: Candidate) -> list[str]:
        """Returns the paths of the parts of a cut batch that hold data and were not understood.

        Those are opaque objects with data inside, and sparse, nested and quantized tensors. If no
        axis was found at all, they are also the leaves that have a dimension longer than 1.
        """
        return left_whole.left_whole(self, self.plan(candidate))

    def floor(self, number: int) -> int:
        """Returns the fewest indices that an axis may keep: 0 for items and edges, else 1."""
        if any(dependent.kind == "positions" for dependent in self.axes[number].dependents):
            return 1  # valid positions need an index to point to
        flat = any(each.flat == number for each in self.segments)
        is_edges = any(graph.edges == number for graph in self.graphs)
        return 0 if flat or is_edges or any(dim.ragged for dim in self.axes[number].dims) else 1

    def settle(self, candidate: Candidate) -> Candidate:
        """Returns the candidate without the flat items whose rows it drops."""
        settled = list(candidate)
        for each in self.segments:
            settled[each.flat] &= each.items_of(settled[each.rows])
        return tuple(settled)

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
        # The user indexes a table with a row column as a whole, so it is listed as a whole.
        flats = {each.flat: each for each in self.segments if each.dependent.column is None}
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
