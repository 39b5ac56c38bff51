"""Makes the smaller batch that a plan describes. The original batch is not modified."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from badbatch.batch.array import Array
from badbatch.batch.dependent_fields import DependentField, indices_of, rewrite
from badbatch.batch.edits import fitted, plain_number
from badbatch.batch.remap import Remap
from badbatch.batch.tree import Node, Place
from badbatch.search.kept import Kept

Cell = tuple[str, tuple[int, ...]]  # a leaf's path, and coordinates in the batch as given


@dataclass(frozen=True)
class Plan:
    """Says what to keep and change of a batch. It is plain data, to be sent to a trial process."""

    kept: Mapping[Place, Kept] = field(default_factory=dict)  # other dimensions stay whole
    dependents: tuple[tuple[DependentField, int], ...] = ()
    """The fields to rewrite, each with the size of its target dimension before the cut."""
    zeroed: Mapping[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)
    """The leaves to fill with zeros, each with the cells that keep their values."""
    edits: Mapping[Cell, float] = field(default_factory=dict)
    """New values for single cells. They are written last, as `edits.fitted` converts them."""
    remaps: tuple[Remap, ...] = ()  # these come first, and so see the values as given

    def along(self, node: Node, dim: int) -> Kept:
        """Returns the indices that are kept of one dimension of a node."""
        return self.kept.get((node.path, dim), Kept.first(node.shape[dim]))

    def shape_of(self, node: Node) -> tuple[int, ...]:
        """Returns the shape that a node has after the cut."""
        return tuple(len(self.along(node, dim)) for dim in range(len(node.shape)))

    def original(self, node: Node, at: tuple[int, ...]) -> tuple[int, ...]:
        """Converts coordinates in a cut leaf to coordinates in the batch as given."""
        found = (self.kept.get((node.path, dim)) for dim in range(len(at)))
        return tuple(i if kept is None else kept[i] for kept, i in zip(found, at, strict=True))

    def local(self, node: Node, at: tuple[int, ...]) -> tuple[int, ...] | None:
        """The inverse of `original`. Returns None for a cell that the cut drops."""
        kept = [self.along(node, dim) for dim in range(len(at))]
        inside = all(index in each for each, index in zip(kept, at, strict=True))
        return tuple(map(Kept.rank, kept, at)) if inside else None


def cut(node: Node, plan: Plan, place: Callable[[Node], Any] = lambda leaf: leaf.value) -> Node:
    """Returns the cut batch as a new tree, whose nodes keep the paths that they had.

    `place` receives each cut leaf and returns the value to use, such as a copy on the GPU.
    """
    if node.adapter is None:
        leaf = _cut_leaf(node, plan)
        return replace(leaf, value=place(leaf))
    if not node.is_list:
        children = {key: cut(child, plan, place) for key, child in node.children.items()}
        parts: Any = {key: child.value for key, child in children.items()}
        whole = node.value
        if node.adapter.take_rows:
            column = next(iter(node.children.values()))
            whole = node.adapter.take_rows(whole, list(plan.along(column, 0)))
        return replace(node, value=node.adapter.join(whole, parts), children=children)
    items = [cut(node.children[index], plan, place) for index in plan.along(node, 0)]
    value = node.adapter.join(node.value, [item.value for item in items])
    return replace(node, value=value, shape=(len(items),), children=dict(enumerate(items)))


def count_elements(node: Node, plan: Plan) -> int:
    """Counts the tensor elements, characters and list items that `plan` would leave."""
    if node.is_list:
        items = (node.children[index] for index in plan.along(node, 0))
        return sum(
            1 if isinstance(item.value, str) else max(1, count_elements(item, plan))
            for item in items
        )
    if node.adapter:
        return sum(count_elements(child, plan) for child in node.children.values())
    if not node.shape:
        return int(node.is_array)
    return math.prod(plan.shape_of(node))


def _cut_leaf(node: Node, plan: Plan) -> Node:
    for remap in plan.remaps:
        node = replace(node, value=remap.applied(node))
    shape = plan.shape_of(node)
    if node.members is not None:
        # Edits may make members equal or reorder them. The node still indexes them as cut.
        members = _edited_items([node.members[i] for i in plan.along(node, 0)], node, plan)
        return replace(node, value=type(node.value)(members), shape=shape, members=tuple(members))
    return replace(node, value=_cut_value(_rewritten(node, plan), node, plan), shape=shape)


def _rewritten(node: Node, plan: Plan) -> Any:
    """Returns a leaf's value, still whole, with its dependent field rewritten if it has one."""
    value = node.value
    for dependent, size in plan.dependents:
        if dependent.path != node.path:
            continue
        numbers = rewrite(dependent.kind, dependent.values(node), plan.kept[dependent.target], size)
        if dependent.column is None:
            value = _like(value, numbers)
        else:
            value = value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
            value[:, dependent.column] = _like(value, numbers)
    return value


def _cut_value(value: Any, node: Node, plan: Plan) -> Any:
    if isinstance(value, np.ndarray):
        return _edited_array(_sliced(value, node, plan).copy(), node, plan)
    if isinstance(value, torch.Tensor):
        tensor = _edited_array(_sliced(value.detach(), node, plan).clone(), node, plan)
        return tensor.requires_grad_(node.value.requires_grad)
    if not node.shape:
        is_number = _is_changed(node, plan) and node.numbers() is not None
        return _edited_items([value], node, plan)[0] if is_number else _copied(value)
    items = [value[index] for index in plan.along(node, 0)]
    if isinstance(value, str):
        return "".join(items)
    return type(value)(_edited_items(items, node, plan))


def _sliced(array: Any, node: Node, plan: Plan) -> Any:
    dims = range(len(node.shape))
    cuts = [(dim, plan.kept[node.path, dim]) for dim in dims if (node.path, dim) in plan.kept]
    # Contiguous cuts go first: they are views, and leave less for the other cuts to copy.
    for dim, kept in sorted(cuts, key=lambda each: len(each[1].spans)):
        index: Any = slice(*kept.spans[0]) if len(kept.spans) == 1 else indices_of(kept)
        array = array[(*[slice(None)] * dim, index)]
    return array


def _edited_array(array: Any, node: Node, plan: Plan) -> Any:
    """Zeroes and edits a cut array in place, and returns it."""
    if node.path in plan.zeroed:
        spared = {at: copy.deepcopy(array[at]) for at in _spared(node, plan)}
        array[...] = 0
        for at, value in spared.items():
            array[at] = value
    for at, value in _edits(node, plan):
        if (number := fitted(value, array)) is not None:
            is_tensor = isinstance(array, torch.Tensor)
            array[at] = torch.tensor(number, dtype=array.dtype) if is_tensor else number
    return array


def _edited_items(items: list[Any], node: Node, plan: Plan) -> list[Any]:
    """Returns the plain numbers of a cut leaf, zeroed and edited. A scalar is a list of one."""
    if node.path in plan.zeroed:
        spared = {at[0] if at else 0 for at in _spared(node, plan)}
        items = [x if n in spared or x is None else plain_number(0, x) for n, x in enumerate(items)]
    for at, value in _edits(node, plan):
        index = at[0] if at else 0
        items[index] = plain_number(value, items[index])
    return items


def _is_changed(node: Node, plan: Plan) -> bool:
    return node.path in plan.zeroed or any(path == node.path for path, _ in plan.edits)


def _spared(node: Node, plan: Plan) -> list[tuple[int, ...]]:
    cells = (plan.local(node, at) for at in plan.zeroed[node.path])
    return [at for at in cells if at is not None]


def _edits(node: Node, plan: Plan) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yields the edits of a leaf that the cut keeps, with their coordinates in the cut leaf."""
    for (path, cell), value in plan.edits.items():
        if path == node.path and (at := plan.local(node, cell)) is not None:
            yield at, value


def _like(value: Any, numbers: Array) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.as_tensor(numbers).to(value)
    if isinstance(value, np.ndarray):
        return numbers.astype(value.dtype)
    return type(value)(numbers.tolist())


def _copied(value: Any) -> Any:
    """Returns a deep copy if possible, since the step may modify an object such as a cache."""
    if callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
