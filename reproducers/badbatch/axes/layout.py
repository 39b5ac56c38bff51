"""Holds the axes of a batch, and converts a candidate of the search into a plan for a cut."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from badbatch.axes.cut import Plan, count_elements
from badbatch.axes.dependent_fields import DependentField, Integers, bounds, integers
from badbatch.axes.tree import Node, Place
from badbatch.report import KeptAxis
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate


@dataclass(frozen=True)
class Dim:
    """One dimension of a node, or the same one in every item of a list."""

    label: str  # the path, or the pattern that covers all `paths`
    paths: tuple[str, ...]
    dim: int
    size: int
    ragged: bool = False  # its size differs from one list item to the next
    scale: int = 1  # entries per index of the axis, such as audio samples per frame
    extra: int = 0  # entries after the last index, such as the closing offset

    @property
    def places(self) -> Iterator[Place]:
        return ((path, self.dim) for path in self.paths)

    @property
    def axis_size(self) -> int:
        return (self.size - self.extra) // self.scale

    def entries(self, kept: Kept) -> Kept:
        """Converts kept indices of the axis to kept indices of this dimension."""
        spans = [(start * self.scale, stop * self.scale) for start, stop in kept.spans]
        end = spans[-1][1] if spans else 0
        return Kept.joining([*spans, (end, end + self.extra)])


@dataclass(frozen=True)
class Axis:
    """Dimensions that are cut together, and the dependent fields that describe them."""

    dims: tuple[Dim, ...]
    dependents: tuple[DependentField, ...] = ()
    name: str = ""

    @property
    def size(self) -> int:
        return self.dims[0].axis_size

    @property
    def key(self) -> str:
        """Identifies the axis in a checkpoint. It is the same in every run on this batch."""
        return f"{self.dims[0].label}:{self.dims[0].dim}"


@dataclass(frozen=True)
class Segments:
    """Says which index of the axis `rows` each item of the axis `flat` belongs to."""

    flat: int
    rows: int
    bounds: Integers

    def row_of(self, item: int) -> int:
        return int(self.bounds.searchsorted(item, "right")) - 1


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

    @cached_property
    def segments(self) -> list[Segments]:
        found = []
        for number, axis in enumerate(self.axes):
            for dependent in axis.dependents:
                own, values = (
                    self.owners.get((dependent.path, 0)),
                    integers(self.nodes[dependent.path]),
                )
                if own and values is not None and dependent.kind in ("offsets", "counts", "rows"):
                    flat, rows = (own[0], number) if dependent.kind == "rows" else (number, own[0])
                    sizes = self.axes[flat].size, self.axes[rows].size
                    found.append(Segments(flat, rows, bounds(dependent, values, *sizes)))
        return found

    def floor(self, number: int) -> int:
        """Returns the fewest indices that an axis may keep: 0 if it is flat or ragged, else 1."""
        if any(dependent.kind == "positions" for dependent in self.axes[number].dependents):
            return 1  # valid positions need an index to point to
        flat = any(each.flat == number for each in self.segments)
        return 0 if flat or any(dim.ragged for dim in self.axes[number].dims) else 1

    def settle(self, candidate: Candidate) -> Candidate:
        """Returns the candidate without the flat items whose rows it drops."""
        settled = list(candidate)
        for each in self.segments:
            spans = settled[each.rows].spans
            alive = sorted({(int(each.bounds[a]), int(each.bounds[b])) for a, b in spans})
            settled[each.flat] &= Kept.joining(alive)
        return tuple(settled)

    def plan(self, candidate: Candidate) -> Plan:
        kept: dict[Place, Kept] = {}
        dependents = []
        for axis, indices in zip(self.axes, candidate, strict=False):
            if indices != Kept.first(axis.size):
                kept |= {place: dim.entries(indices) for dim in axis.dims for place in dim.places}
                dependents += [
                    (dependent, self.owners[dependent.target][1].size)
                    for dependent in axis.dependents
                ]
        return Plan(kept, tuple(dependents))

    def elements(self, candidate: Candidate) -> int:
        return count_elements(self.root, self.plan(candidate))

    def is_alive(self, path: str, plan: Plan) -> bool:
        """Whether a node survives the cut: `plan` keeps each list item that contains it."""
        return all(i in plan.along(self.nodes[outer], 0) for outer, i in self.nodes[path].within)

    def describe(self, candidate: Candidate) -> Iterator[KeptAxis]:
        """Yields the axes as the report lists them. A flat axis is listed once per kept row."""
        plan, flats = self.plan(candidate), {each.flat: each for each in self.segments}
        for number, (axis, kept) in enumerate(zip(self.axes, candidate, strict=False)):
            alive = [dim for dim in axis.dims if any(self.is_alive(p, plan) for p in dim.paths)]
            dims = [f"{dim.label}:{dim.dim}" for dim in alive]
            if number in flats:
                edges = flats[number].bounds
                for row in candidate[flats[number].rows]:
                    start, stop = int(edges[row]), int(edges[row + 1])
                    spans = [
                        (a - start, b - start) for a, b in (kept & Kept(((start, stop),))).spans
                    ]
                    name = f"{axis.name} of row {row}"  # the web page matches this wording
                    yield KeptAxis(name=name, dims=dims, size=stop - start, kept=spans)
            elif dims:
                yield KeptAxis(name=axis.name, dims=dims, size=axis.size, kept=list(kept.spans))
