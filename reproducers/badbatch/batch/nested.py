"""Walks values that are nested in lists, tuples and dicts, such as an operator's arguments."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

MAX_DEPTH = 32
_CONTAINERS = frozenset({list, tuple, dict, OrderedDict})


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields each tensor in `value`, in order."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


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
