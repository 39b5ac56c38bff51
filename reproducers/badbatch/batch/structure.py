"""Says which dimensions of a batch belong to which axis, and how flat axes are divided."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from badbatch.batch.axis import Axis, Dim, Segments, segments_of
from badbatch.batch.cut import Cell
from badbatch.batch.dependent_fields import DIVIDERS
from badbatch.batch.tree import Node, Place


@dataclass(frozen=True)
class Structure:
    """A batch and its axes. An axis is known by its number, which is its index in `axes`."""

    root: Node
    axes: tuple[Axis, ...]
    nodes: Mapping[str, Node]  # by path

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
            if own and own[0] != target[0] and dependent.kind in (*DIVIDERS, "rows"):
                values = dependent.values(self.nodes[dependent.path])
                found.append(segments_of(dependent, values, own, target))
        return found

    def has_items_of(self, number: int) -> bool:
        """Whether a flat axis is divided among the indices of the axis `number`."""
        return any(each.rows == number for each in self.segments)

    def can_repeat(self, number: int) -> bool:
        """Whether an axis may hold an index twice. No dependent field could describe that."""
        return not (self.axes[number].dependents or self.has_items_of(number))

    def field_of(self, leaf: Node) -> list[Node]:
        """Returns the leaf, and the same one in every other item of the lists around it."""
        return [each for each in self.root.leaves() if each.pattern == leaf.pattern]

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
