"""Walks nested values: plain containers, such as an operator's arguments, or a whole batch."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from badbatch.batch.adapters import adapter_for

MAX_DEPTH = 32
_CONTAINERS = frozenset({list, tuple, dict, OrderedDict})


def tensors_in(
    value: Any, depth: int = MAX_DEPTH, opens_objects: bool = False
) -> Iterator[torch.Tensor]:
    """Yields each tensor in `value`, in order. An object is opened by reading its attributes."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1, opens_objects)
    elif opens_objects and type(fields := getattr(value, "__dict__", None)) is dict:
        yield from tensors_in(fields, depth, opens_objects)


def map_leaves(
    change: Callable[[Any], Any], value: Any, depth: int = MAX_DEPTH, max_items: float = 1e9
) -> Any:
    """Returns `value` with new containers, and with `change` applied to all else.

    A container deeper than `depth`, longer than `max_items` or of a subclass counts as a leaf.
    """
    kind = type(value)
    if kind not in _CONTAINERS or not depth or len(value) > max_items:
        return change(value)
    if not value:
        return kind()
    if isinstance(value, dict):
        return kind({key: map_leaves(change, x, depth - 1, max_items) for key, x in value.items()})
    return kind([map_leaves(change, item, depth - 1, max_items) for item in value])


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Returns `value` with each of its tensors changed."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def map_batch(change: Callable[[torch.Tensor], Any], batch: Any, depth: int = MAX_DEPTH) -> Any:
    """Returns a batch of the same types, with each of its tensors changed."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return change(leaf)
        if not depth or (adapter := adapter_for(leaf)) is None:
            return leaf
        try:
            return adapter.join(leaf, map_batch(change, adapter.split(leaf), depth - 1))
        except (TypeError, ValueError, AttributeError):
            return leaf  # a container that cannot be rebuilt must not stop the training

    return map_leaves(changed, batch, depth)
