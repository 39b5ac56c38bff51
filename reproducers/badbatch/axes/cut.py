"""Makes the smaller batch that a plan describes. The original batch is not modified."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from badbatch.axes.dependent_fields import DependentField, indices_of, integers, rewrite
from badbatch.axes.tree import Node, Place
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
    """New values for single cells. They are written last."""

    def along(self, node: Node, dim: int) -> Kept:
        """Returns the indices that are kept of one dimension of a node."""
        return self.kept.get((node.path, dim), Kept.first(node.shape[dim]))

    def original(self, node: Node, at: tuple[int, ...]) -> tuple[int, ...]:
        """Converts coordinates in a cut leaf to coordinates in the batch as given."""
        found = (self.kept.get((node.path, dim)) for dim in range(len(at)))
        return tuple(i if kept is None else kept[i] for kept, i in zip(found, at, strict=True))


def cut(node: Node, plan: Plan, place: Callable[[Node], Any] = lambda leaf: leaf.value) -> Node:
    """Returns the cut batch as a new tree, whose nodes keep the paths that they had.

    `place` receives each cut leaf and returns the value to use, such as a copy on the GPU.
    """
    if node.adapter is None:
        shape = tuple(len(plan.along(node, dim)) for dim in range(len(node.shape)))
        leaf = replace(node, value=_cut_leaf(node, plan), shape=shape)
        return replace(leaf, value=place(leaf))
    if not node.is_list:
        children = {key: cut(child, plan, place) for key, child in node.children.items()}
        parts: Any = {key: child.value for key, child in children.items()}
        return replace(node, value=node.adapter.join(node.value, parts), children=children)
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
    return math.prod(len(plan.along(node, dim)) for dim in range(len(node.shape)))


def _cut_leaf(node: Node, plan: Plan) -> Any:
    value = node.value
    for dependent, size in plan.dependents:
        if dependent.path == node.path and (values := integers(node)) is not None:
            value = _like(value, rewrite(dependent.kind, values, plan.kept[dependent.target], size))
    if not node.shape and not node.is_array:
        return _copied(value)
    if not node.is_array:
        items = [value[index] for index in plan.along(node, 0)]
        if isinstance(value, str):
            return "".join(items)
        return type(value)(_edited(np.array(items, object), node, plan).tolist())
    if isinstance(value, np.ndarray):
        return _edited(_sliced(value, node, plan).copy(), node, plan)
    tensor = _edited(_sliced(value.detach(), node, plan).clone(), node, plan)
    return tensor.requires_grad_(value.requires_grad)


def _sliced(array: Any, node: Node, plan: Plan) -> Any:
    cuts = [(dim, plan.kept.get((node.path, dim))) for dim in range(len(node.shape))]
    # Contiguous cuts go first: they are views, and leave less for the other cuts to copy.
    for dim, kept in sorted(
        ((d, k) for d, k in cuts if k is not None), key=lambda c: len(c[1].spans)
    ):
        index: Any = slice(*kept.spans[0]) if len(kept.spans) == 1 else indices_of(kept)
        array = array[(*[slice(None)] * dim, index)]
    return array


def _edited(array: Any, node: Node, plan: Plan) -> Any:
    def local(at: tuple[int, ...]) -> tuple[int, ...] | None:
        kept = [plan.along(node, dim) for dim in range(len(at))]
        inside = all(index in each for each, index in zip(kept, at, strict=True))
        return tuple(map(Kept.rank, kept, at)) if inside else None

    if node.path in plan.zeroed:
        spared = [at for at in map(local, plan.zeroed[node.path]) if at is not None]
        values = [copy.deepcopy(array[at]) for at in spared]
        array[...] = 0
        for at, value in zip(spared, values, strict=True):
            array[at] = value
    for (path, cell), value in plan.edits.items():
        if path == node.path and (edited := local(cell)) is not None:
            array[edited] = value
    return array


def _like(value: Any, numbers: np.ndarray[Any, Any]) -> Any:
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
