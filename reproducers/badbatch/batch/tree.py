"""Parses a batch into a tree of containers and leaves, each with the path that reports use."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from badbatch.batch.adapters import ARGUMENTS, Adapter, adapter_for
from badbatch.batch.array import Array
from badbatch.contract.errors import BadInput

MAX_DEPTH = int(os.environ.get("BADBATCH_MAX_DEPTH") or 32)

_REALS = (int, float, np.integer, np.floating, np.bool_)

Place = tuple[str, int]  # a node's path, and one of its dimensions


@dataclass(frozen=True, eq=False)
class Node:
    """A container of the batch, or a leaf: an array, a string, a list or set of numbers, etc."""

    path: str  # inputs[1][4]['boxes']
    pattern: str  # inputs[1][*]['boxes']
    value: Any
    shape: tuple[int, ...] = ()  # a list of items has one dimension, and a record none
    within: tuple[tuple[str, int], ...] = ()  # the lists around it, and its index in each
    adapter: Adapter | None = None  # leaves have none
    children: Mapping[Any, "Node"] = field(default_factory=dict)
    members: tuple[Any, ...] | None = None  # for a set of numbers, the order that indexes them

    @property
    def name(self) -> str:
        """The last field name in the path, such as `boxes`, or "" if there is none."""
        names = re.findall(r"""(?:\.|\[['"])([^\W\d]\w*)""", self.path)
        return names[-1].lstrip("_") if names else ""

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, torch.Tensor | np.ndarray)

    @property
    def is_target(self) -> bool:
        return self.path.startswith("targets")

    @property
    def is_set(self) -> bool:
        return self.members is not None

    @property
    def is_frame(self) -> bool:
        """Whether this is a DataFrame or a Series, whose children are its columns."""
        return self.adapter is not None and self.adapter.take_rows is not None

    @property
    def is_list(self) -> bool:
        return self.adapter is not None and bool(self.shape)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def leaves(self) -> Iterator["Node"]:
        return (node for node in self.walk() if node.adapter is None)

    def numbers(self) -> Array | None:
        """Returns a leaf's values as an array, or None unless they are all real numbers."""
        value = self.value if self.members is None else self.members
        if isinstance(value, torch.Tensor):
            if not _is_dense(value) or value.is_meta or value.is_complex():
                return None
            value = value.detach().cpu()
            # NumPy has neither bfloat16 nor the 8-bit floats.
            is_narrow = value.is_floating_point() and value.element_size() < 4
            value = value.float() if is_narrow and value.dtype is not torch.half else value
            value = value.numpy(force=True)
        elif self.adapter or not isinstance(value, (np.ndarray, list, tuple, *_REALS)):
            return None
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else None


def parse(batch: Mapping[str, Any], spread: bool = False) -> Node:
    """Returns the tree of a batch's `inputs` and `targets`. With `spread`, inputs are `*args`."""
    children = {
        name: _parse(value, name, name, (), 0, ARGUMENTS if spread and name == "inputs" else None)
        for name, value in batch.items()
    }
    return Node("", "", batch, adapter=adapter_for({}), children=children)


def _parse(
    value: Any,
    path: str,
    pattern: str,
    within: tuple[tuple[str, int], ...],
    depth: int,
    adapter: Adapter | None = None,
) -> Node:
    if depth > MAX_DEPTH:
        raise BadInput(
            "too_deep",
            f"The batch is nested more than {MAX_DEPTH} levels deep, at {path[:80]}.",
            "Remove any part that refers to itself. Then flatten it, or raise BADBATCH_MAX_DEPTH.",
        )
    adapter = adapter or adapter_for(value)
    is_set = isinstance(value, set | frozenset)
    if adapter is None and is_set and all(isinstance(item, _REALS) for item in value):
        return Node(path, pattern, value, (len(value),), within, members=tuple(sorted(value)))
    if adapter is None:
        return Node(path, pattern, value, _shape(value), within)
    parts, children = adapter.split(value), {}
    if isinstance(parts, list):
        for index, item in enumerate(parts):
            inside = (*within, (path, index))
            children[index] = _parse(item, f"{path}[{index}]", f"{pattern}[*]", inside, depth + 1)
        return Node(path, pattern, value, (len(parts),), within, adapter, children)
    for key, part in parts.items():
        step = adapter.step.format(key)
        children[key] = _parse(part, path + step, pattern + step, within, depth + 1)
    return Node(path, pattern, value, (), within, adapter, children)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape) if _is_dense(value) else ()
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, str | bytes | list | tuple) else ()
