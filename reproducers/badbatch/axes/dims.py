"""Lists the dimensions of a batch, and the groups of them that discovery should probe."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations

from badbatch.axes.axis import Axis, Dim, Group
from badbatch.axes.dependent_fields import DependentField, integers
from badbatch.axes.layout import Layout
from badbatch.axes.tree import Node
from badbatch.errors import BadInput
from badbatch.request import parse_axis


def all_dims(layout: Layout, dependents: Sequence[DependentField]) -> list[Dim]:
    """Returns every dimension of the batch.

    Inside a list, a dimension that has the same size in all items is one `Dim`. One whose size
    varies is a separate `Dim` for each item.
    """
    columns: dict[tuple[str, int], list[Node]] = {}
    for node in layout.nodes.values():
        for dim in range(len(node.shape)):
            columns.setdefault((node.pattern, dim), []).append(node)
    dims = []
    for (pattern, dim), nodes in columns.items():
        if len({node.shape[dim] for node in nodes}) > 1:
            dims += [Dim(x.path, (x.path,), dim, x.shape[dim], ragged=True) for x in nodes]
        else:
            label = pattern if len(nodes) > 1 else nodes[0].path
            dims.append(Dim(label, tuple(x.path for x in nodes), dim, nodes[0].shape[dim]))
    offsets = {dependent.path: dependent for dependent in dependents if dependent.kind == "offsets"}
    sizes = {dim.size for dim in dims if dim.label not in offsets}

    def has_closing_offset(dim: Dim) -> bool:
        values = integers(layout.nodes[dim.label]) if dim.label in offsets else None
        flat = layout.nodes[offsets[dim.label].target[0]] if values is not None else None
        closes = values is not None and flat is not None and values[-1] == flat.shape[0]
        return closes and (dim.size - 1 in sizes or dim.size not in sizes)

    return [replace(dim, extra=1) if has_closing_offset(dim) else dim for dim in dims]


def joint_cuts(dims: Group, layout: Layout) -> Iterator[Group]:
    """Yields the groups of equal-sized `dims` to try cutting together, the likeliest first."""
    nodes = {dim: layout.nodes[dim.paths[0]] for dim in dims}
    # A string that is as long as a tensor is usually an option, so the first group omits it.
    no_text = tuple(dim for dim in dims if not isinstance(nodes[dim].value, str))
    first = no_text if any(node.is_array for node in nodes.values()) else dims
    no_features = tuple(dim for dim in first if not _may_be_features(dim, nodes[dim]))
    subsets = (combinations(dims, count) for count in range(len(dims) - 1, 0, -1))
    return _distinct(chain([first, dims], _by_position(first), [no_features], *subsets))


def parts_of(dims: Group, layout: Layout) -> Iterator[Group]:
    """Yields the subsets of `dims` that might be a separate axis, the likeliest first."""
    from_end = {dim: len(layout.nodes[dim.paths[0]].shape) - dim.dim for dim in dims}
    by_end = (
        tuple(d for d in dims if from_end[d] == end) for end in sorted(set(from_end.values()))
    )
    subsets = (combinations(dims, count) for count in range(1, len(dims) // 2 + 1))
    seen = {frozenset(dims)}
    for part in _distinct(chain(_by_position(dims), by_end, *subsets)):
        if frozenset(part) not in seen:
            seen.add(frozenset(dims) - set(part))
            yield part


def in_step_with(dims: Group, others: Iterable[Dim]) -> Iterator[Group]:
    """Yields `dims` joined by those of `others` whose size is one more, or a multiple.

    A rollout has one more state than actions, and a waveform has many samples for each frame.
    """
    size, partners = dims[0].axis_size, {}
    for other in others:
        if other.size == size + 1:
            partners[other] = replace(other, extra=1)
        elif other.size > size and other.size % size == 0:
            partners[other] = replace(other, scale=other.size // size)
    by_size = (
        tuple(dim for dim in partners.values() if dim.size == each)
        for each in sorted({dim.size for dim in partners})
    )
    return (dims + group for group in _distinct(chain(by_size, [tuple(partners.values())])))


def stated_axes(
    layout: Layout, texts: Iterable[str], dependents: Sequence[DependentField]
) -> Layout:
    """Returns the layout with the axes that the user gave as `NAME=PATH:DIM,...`."""
    known = all_dims(layout, dependents)
    for name, places in map(parse_axis, texts):
        dims = tuple(_stated_dim(layout, known, *place) for place in dict.fromkeys(places))
        taken = [dim for dim in dims if any(place in layout.owners for place in dim.places)]
        if taken or len({dim.axis_size for dim in dims}) > 1:
            listed = ", ".join(
                f"{dim.label}:{dim.dim} has size {dim.size}" for dim in taken or dims
            )
            raise BadInput(
                "bad_axis",
                f"The axis `{name}` cannot be cut as one: {listed}.",
                "Give each axis dimensions of one size, and each dimension one axis.",
            )
        layout = layout.plus(replace(with_dependents(dims, dependents), name=name))
    return layout


def with_dependents(dims: Group, dependents: Iterable[DependentField]) -> Axis:
    """Returns an axis of `dims`, with those of `dependents` that describe one of them."""
    places = {place for dim in dims for place in dim.places}
    return Axis(
        dims,
        tuple(dict.fromkeys(dependent for dependent in dependents if dependent.target in places)),
    )


def _stated_dim(layout: Layout, known: list[Dim], path: str, number: int) -> Dim:
    def plain(text: str) -> list[str]:
        return re.findall(r"[^\[\].'\"]+", text)  # a shell strips the quotes in inputs['ids']

    for dim in known:
        rank = len(layout.nodes[dim.paths[0]].shape)
        if plain(dim.label) == plain(path) and number in (dim.dim, dim.dim - rank):
            return dim
        for own in dim.paths if number in (dim.dim, dim.dim - rank) else ():
            if plain(own) == plain(path):
                return replace(dim, label=own, paths=(own,))
    listed = ", ".join(f"{dim.label}:{dim.dim} ({dim.size})" for dim in known[:30])
    raise BadInput(
        "bad_axis", f"The batch has no dimension {path}:{number}.", f"Choose from: {listed}."
    )


def _by_position(dims: Group) -> Iterator[Group]:
    return (tuple(d for d in dims if d.dim == at) for at in sorted({dim.dim for dim in dims}))


def _may_be_features(dim: Dim, node: Node) -> bool:
    return 0 < dim.dim == len(node.shape) - 1 and "float" in str(getattr(node.value, "dtype", ""))


def _distinct(groups: Iterable[Group]) -> Iterator[Group]:
    seen: set[Group] = {()}
    for group in groups:
        if group not in seen:
            seen.add(group)
            yield group
