"""Names each axis for what it runs along: batch, length, height, nodes, items and so on."""

from collections import Counter
from dataclasses import replace

from badbatch.batch.axis import Axis, Dim
from badbatch.batch.layout import Layout
from badbatch.batch.tree import Node

MOST_COLOURS = 4
_SPATIAL = ("width", "height", "depth")  # counted from the last spatial dimension


def named(layout: Layout) -> Layout:
    """Returns the layout with a distinct name for each axis, replacing any earlier names.

    Axes of one kind are told apart by a field's name, as in "source length" and "target length".
    """
    layout = replace(layout, axes=tuple(replace(axis, name="") for axis in layout.axes))
    kinds = [_kind(layout, number) for number in range(len(layout.axes))]
    choices = [_choices(layout, axis, kind) for axis, kind in zip(layout.axes, kinds, strict=True)]
    uses = Counter(name for names in choices for name in set(names))
    names = [next(name for name in each if uses[name] == 1) for each in choices]
    axes = (replace(axis, name=name) for axis, name in zip(layout.axes, names, strict=True))
    return replace(layout, axes=tuple(axes))


def _kind(layout: Layout, number: int) -> str:
    if number == layout.batch_axis:
        return "batch"
    if any(number == graph.nodes for graph in layout.graphs):
        return "nodes"
    if any(number == graph.edges for graph in layout.graphs):
        return "edges"
    dims = [(layout.nodes[dim.paths[0]], dim) for dim in layout.axes[number].dims]
    if any(each.flat == number for each in layout.segments):
        return "items"
    if all(node.is_list or node.is_set for node, _ in dims):
        return "items"
    # A 4-D mask or attention cache is no image: it shares its length with the 2-D ids.
    is_sequence = any(len(node.shape) + len(node.within) < 3 for node, _ in dims)
    roles = dict.fromkeys(filter(None, (_image_role(node, dim) for node, dim in dims)))
    return " and ".join(roles) if roles and not is_sequence else "length"


def _image_role(node: Node, dim: Dim) -> str | None:
    """Returns what a dimension is, if its leaf is a batch of images or volumes or one of a list."""
    rank = len(node.shape)
    if rank + bool(node.within) not in (4, 5):
        return None
    first = 0 if node.within else 1
    channels = first
    if node.shape[first] > MOST_COLOURS >= node.shape[-1]:
        channels = rank - 1
    elif rank - first == 4 and node.shape[first] > MOST_COLOURS >= node.shape[first + 1]:
        first = channels = first + 1  # a video of `[frames, channels, height, width]`
    if dim.dim == channels:
        return "channels"
    spatial = [each for each in reversed(range(first, rank)) if each != channels]
    return _SPATIAL[spatial.index(dim.dim)] if dim.dim in spatial else None


def _choices(layout: Layout, axis: Axis, kind: str) -> list[str]:
    """Returns names for an axis, the shortest first. No other axis can have the last one."""
    dim = axis.dims[0]
    node = layout.nodes[dim.paths[0]]
    record = layout.parent_of(node)
    fields = [node.name, record.name if record else "", dim.label]
    numbered = f"dimension {dim.dim} of {dim.label}"
    return [kind, *(f"{field} {kind}" for field in fields if field), numbered]
