"""Splits an axis whose dimensions have the same size only by chance.

A model that runs with two dimensions at different sizes does not prove them unrelated. Many
broadcast, pad or truncate a mask that does not fit its ids, so a mask always stays with some data.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from badbatch.batch.axis import Group
from badbatch.batch.dependent_fields import integers
from badbatch.batch.dims import parts_of, with_dependents
from badbatch.batch.layout import Layout
from badbatch.batch.padding import is_mask, is_padding_mask_of
from badbatch.batch.probes import Probed, Prober, Reach, listed
from badbatch.batch.tree import Node
from badbatch.search.kept import Kept

log = logging.getLogger(__name__)

MAX_CONSIDERED = 512  # ways to split one axis that are looked at
MAX_PROBED = 32  # and those of them that are probed


def split(prober: Prober, cut: Probed, number: int, longer: Kept | None = None) -> Probed:
    """Splits the axis `number` wherever the model runs with either part longer than the other."""
    axis, short = cut.layout.axes[number], cut.base[number]
    before, after = cut.base[:number], cut.base[number + 1 :]

    def runs(layout: Layout, first: Kept, *last: Kept) -> bool:
        return prober.run(layout, (*before, first, *after, *last)).evidence.reach is Reach.END

    splits = _possible_splits(axis.dims, cut)
    if not splits:
        return cut
    if longer is None:
        longer = short.restored(len(short) + 1, axis.size)
        if len(short) >= axis.size or not runs(cut.layout, longer):
            longer = Kept.first(axis.size)
    for part, rest in splits:
        axes = list(cut.layout.axes)
        axes[number] = with_dependents(part, axis.dependents)
        layout = replace(cut.layout, axes=(*axes, with_dependents(rest, axis.dependents)))
        for candidate in (*before, longer, *after, short), (*before, short, *after, longer):
            tried = prober.run(layout, candidate)
            for changed in len(axes), number:
                if tried.evidence.suspects:  # such as edges that were valid by luck, at one size
                    tried = prober.mended(tried, Reach.END, candidate, changed)
            if tried.evidence.reach is not Reach.END:
                break
            layout = tried.layout
        else:
            log.debug(
                "%s and %s are separate axes: the model runs when their sizes differ",
                listed(part),
                listed(rest),
            )
            apart = replace(cut, layout=layout, base=(*cut.base, short))
            return split(prober, split(prober, apart, number, longer), len(axes), longer)
    return cut


def masks_last(groups: Iterable[Group], dims: Group, layout: Layout) -> list[Group]:
    """Returns groups of `dims` in their order, but with those that hold only masks at the end."""
    masks = {dim for dim in dims if is_mask(layout.nodes[dim.paths[0]])}
    return sorted(groups, key=masks.issuperset)


def masks_left_out(group: Group, dims: Group, layout: Layout) -> list[Group]:
    """Returns, for each mask that has none of its `dims` in `group`, the ones that could join."""
    inside = {dim.label for dim in group}
    outside: dict[str, Group] = {}
    for dim in dims:
        if dim.label not in inside and is_mask(layout.nodes[dim.paths[0]]):
            outside[dim.label] = (*outside.get(dim.label, ()), dim)
    return list(outside.values())


def _possible_splits(dims: Group, cut: Probed) -> list[tuple[Group, Group]]:
    """Returns the splits worth a probe. Those that leave each mask with its data come first."""
    nodes = {dim.label: cut.layout.nodes[dim.paths[0]] for dim in dims}
    masks = [label for label, node in nodes.items() if is_mask(node)]
    data = [label for label in nodes if label not in masks]
    partners: dict[str, list[str]] = {}
    for mask in masks if data else ():
        # Two masks of one kind, such as an encoder's and a decoder's, cover different fields.
        alike = (x for x in partners if _words(nodes[x])[-1] == _words(nodes[mask])[-1])
        partners[mask] = _partners(mask, data, nodes, {partners[x][0] for x in alike})

    def is_read(side: Group) -> bool:
        # An unread field, such as file names, runs at any size but must stay with its rows.
        return any(path in cut.evidence.read for dim in side for path in dim.paths)

    def strays(side: Group, choices: int | None) -> int:
        """Counts the masks that have none of their first `choices` partners on this side."""
        labels = {dim.label for dim in side}
        return sum(labels.isdisjoint(partners[mask][:choices]) for mask in labels & {*partners})

    ways = (
        (part, tuple(dim for dim in dims if dim not in part))
        for part in islice(parts_of(dims, cut.layout), MAX_CONSIDERED)
    )
    read = [sides for sides in ways if all(map(is_read, sides))]
    allowed = [sides for sides in read if not any(strays(side, None) for side in sides)]
    if len(allowed) < len(read):
        log.debug("%s looks like a mask, and stays with the data it covers", ", ".join(masks))
    return sorted(allowed, key=lambda sides: sum(strays(side, 1) for side in sides))[:MAX_PROBED]


def _partners(mask: str, data: list[str], nodes: dict[str, Node], taken: set[str]) -> list[str]:
    """Returns the fields that a mask may cover, the likeliest first.

    If it matches the padding of some, only those count. The hints after that are being in the same
    record, the first word of the name (`query_mask`, `query_ids`), not being `taken` by another
    mask, holding integers, and coming just before the mask.
    """
    order, stem = list(nodes), _words(nodes[mask])[0]

    def unlikeliness(label: str) -> tuple[int, ...]:
        is_named_alike = stem != "" and _words(nodes[label])[0] == stem
        is_sibling = _record(nodes[label]) == _record(nodes[mask])
        distance = order.index(mask) - order.index(label)
        is_ids = integers(nodes[label]) is not None
        hints = is_sibling, is_named_alike, label not in taken, is_ids, distance > 0
        return *(not hint for hint in hints), abs(distance)

    padded = [label for label in data if is_padding_mask_of(nodes[mask], nodes[label])]
    return sorted(padded or data, key=unlikeliness)


def _words(node: Node) -> list[str]:
    return node.name.split("_")


def _record(node: Node) -> str:
    """Returns the path without its last step."""
    return node.path[: max(node.path.rfind("."), node.path.rfind("["), 0)]
