"""Lists the dimensions of a batch, and the groups of them that discovery should probe."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations

from badbatch.batch.axis import Axis, Dim, Group
from badbatch.batch.cut import Plan
from badbatch.batch.dependent_fields import DIVIDERS, DependentField
from badbatch.batch.layout import Layout
from badbatch.batch.row_columns import possible_columns
from badbatch.batch.tree import Node
from badbatch.contract.errors import BadInput
from badbatch.contract.options import parse_axis


def all_dims(layout: Layout, dependents: Sequence[DependentField]) -> list[Dim]:
    """Returns every dimension of the batch.

    Inside a list, a dimension that has the same size in all items is one `Dim`. One whose size
    varies is a separate `Dim` for each item.
    """
    # The keys of a jagged tensor name the model's features, so all of them stay.
    keys = [layout.nodes[dependent.keys] for dependent in dependents if dependent.keys]
    fixed = {node.path for each in keys for node in each.walk()}
    alike: dict[tuple[str, int], list[Dim]] = {}
    for node in layout.nodes.values():
        if node.is_frame:  # its columns are always cut together
            paths = tuple(child.path for child in node.children.values())
            fixed.update(paths)
            rows = Dim(node.path, paths, 0, layout.nodes[paths[0]].shape[0])
            alike.setdefault((node.pattern, 0), []).append(rows)
        for at, size in enumerate(() if node.path in fixed else node.shape):
            alike.setdefault((node.pattern, at), []).append(Dim(node.path, (node.path,), at, size))
    dims = []
    for (pattern, _), each in alike.items():
        if len({dim.size for dim in each}) > 1:
            dims += [replace(dim, ragged=True) for dim in each]
        else:
            paths = tuple(path for dim in each for path in dim.paths)
            dims.append(replace(each[0], label=pattern if each[1:] else each[0].label, paths=paths))
    dividers = {x.path: x for x in dependents if x.kind in DIVIDERS}
    sizes = {x.size for x in dims if x.label not in dividers or dividers[x.label].kind != "offsets"}
    return [
        _divider_dim(dim, dividers[dim.label], layout, sizes) if dim.label in dividers else dim
        for dim in dims
    ]


def by_size(
    layout: Layout,
    plan: Plan,
    dims: Sequence[Dim],
    depth: int,
    dependents: Sequence[DependentField],
) -> list[Group]:
    """Groups the dimensions by size. Outer ones come first, since they shrink the batch most."""

    def depth_of(dim: Dim) -> int:
        return len(layout.nodes[dim.paths[0]].within)

    groups: dict[tuple[int, str], list[Dim]] = {}
    for dim in dims:
        due = depth_of(dim) <= depth or not dim.ragged
        if dim.axis_size > 1 and due and any(layout.is_alive(path, plan) for path in dim.paths):
            # A set has no order, so it lines up with nothing and is a group by itself.
            alone = dim.label if layout.nodes[dim.paths[0]].is_set else ""
            groups.setdefault((dim.axis_size, alone), []).append(dim)
    # Rows cannot be dropped before the flat axes that they divide are known.
    flat = {dependent.target for dependent in dependents if dependent.kind in DIVIDERS}
    flat |= {(dependent.path, 0) for dependent in dependents if dependent.kind == "rows"}
    for (size, _), group in groups.items():
        others = (dim for dim in dims if dim.size != size)
        flat |= {next(x.places) for x in row_tables(Axis(tuple(group)), layout, others)}

    def order(group: list[Dim]) -> tuple[bool, int, int]:
        is_flat = any(next(dim.places) in flat for dim in group)
        return not is_flat, min(dim.dim for dim in group), -len(group)

    current = (group for group in groups.values() if depth in map(depth_of, group))
    return [tuple(group) for group in sorted(current, key=order)]


def row_tables(axis: Axis, layout: Layout, among: Iterable[Dim]) -> Iterator[Dim]:
    """Yields the leading dimensions of the tables that have a column which could number `axis`."""
    leading = [(x.label, layout.nodes[x.paths[0]]) for x in axis.dims if x.dim == 0]
    samples = {label for label, node in leading if node.is_list or len(node.shape) > 1}
    for dim in among:
        table = layout.nodes[dim.paths[0]]
        is_outer = dim.dim == 0 and not table.within
        if is_outer and samples - {dim.label} and possible_columns(table, axis.size):
            yield dim


def joint_cuts(dims: Group, layout: Layout) -> Iterator[Group]:
    """Yields the groups of equal-sized `dims` to try cutting together, the likeliest first."""
    nodes = {dim: layout.nodes[dim.paths[0]] for dim in dims}
    # A string that is as long as a tensor is usually an option, so the first group omits it.
    no_text = tuple(dim for dim in dims if not isinstance(nodes[dim].value, str))
    first = no_text if any(node.is_array for node in nodes.values()) else dims
    # The 4 corners of each image's boxes are no part of a list of 4 images.
    lists = {node.path for node in nodes.values() if node.is_list}
    first = tuple(dim for dim in first if lists.isdisjoint(dict(nodes[dim].within)))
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


def in_step_with(
    dims: Group, others: Iterable[Dim], dependents: Sequence[DependentField]
) -> Iterator[Group]:
    """Yields `dims` joined by those of `others` whose size is one more, or a multiple.

    A rollout has one more state than actions, and a waveform has many samples for each frame.
    Counts that are a multiple may run row by row or key by key, so both orders are tried.
    """
    size, partners = dims[0].axis_size, {}
    for other in others:
        if other.blocks > 1:
            continue
        if other.size == size + 1:
            partners[other] = replace(other, extra=1)
        elif other.axis_size > size and other.axis_size % size == 0:
            partners[other] = replace(other, scale=other.axis_size // size)
    same_size = (
        tuple(dim for dim in partners.values() if dim.axis_size * dim.scale == each)
        for each in sorted({dim.axis_size * dim.scale for dim in partners.values()})
    )
    dividers = {each.path for each in dependents if each.kind in DIVIDERS}

    def both_orders(group: Group) -> tuple[Group, Group]:
        by_key = (replace(x, scale=1, blocks=x.scale) if x.label in dividers else x for x in group)
        return group, tuple(by_key)

    groups = chain.from_iterable(map(both_orders, [*same_size, tuple(partners.values())]))
    return (dims + group for group in _distinct(groups))


def stated_axes(
    layout: Layout, texts: Iterable[str], dependents: Sequence[DependentField]
) -> Layout:
    """Returns the layout with the axes that the user gave as `NAME=PATH:DIM,...`."""
    known = all_dims(layout, dependents)
    for name, places in map(parse_axis, texts):
        dims = tuple(_stated_dim(layout, known, *place) for place in dict.fromkeys(places))
        taken = [dim for dim in dims if any(place in layout.owners for place in dim.places)]
        if taken or len({dim.axis_size for dim in dims}) > 1:
            listed = ", ".join(f"{dim} has size {dim.size}" for dim in taken or dims)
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
    return Axis(dims, tuple(dict.fromkeys(x for x in dependents if x.target in places)))


def _divider_dim(dim: Dim, dependent: DependentField, layout: Layout, sizes: set[int]) -> Dim:
    """Returns the dimension of offsets or counts, with its closing offset and its keys noted."""
    blocks = layout.nodes[dependent.keys].shape[0] if dependent.keys else 1
    if dependent.kind != "offsets":
        return replace(dim, blocks=blocks)
    if dependent.keys:
        return replace(dim, blocks=blocks, extra=dim.size % blocks)
    last = dependent.values(layout.nodes[dim.label])[-1]
    closes = last == layout.nodes[dependent.target[0]].shape[0]
    return replace(dim, extra=int(closes and (dim.size - 1 in sizes or dim.size not in sizes)))


def _stated_dim(layout: Layout, known: list[Dim], path: str, number: int) -> Dim:
    def plain(text: str) -> list[str]:
        return re.findall(r"[^\[\].'\"]+", text)  # a shell strips the quotes in inputs['ids']

    for dim in known:
        if number not in (dim.dim, dim.dim - len(layout.nodes[dim.paths[0]].shape)):
            continue
        if plain(dim.label) == plain(path):
            return dim
        for own in dim.paths:
            if plain(own) == plain(path):
                parent = layout.parent_of(layout.nodes[own])
                is_column = parent is not None and parent.is_frame
                return dim if is_column else replace(dim, label=own, paths=(own,))
    listed = ", ".join(f"{dim} ({dim.size})" for dim in known[:30])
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
