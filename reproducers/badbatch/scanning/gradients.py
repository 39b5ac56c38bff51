"""Stands in for a backward pass, which takes most of a step's time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary


class ZeroGradients:
    """Gives zeros to the leaves of a graph, since a script may clip, scale or log its gradients."""

    def __init__(self) -> None:
        self._zeros: Any = WeakIdKeyDictionary()

    def give(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._zeros:
                self._zeros[leaf] = torch.zeros_like(leaf)
            leaf.grad = self._zeros[leaf]


def leaves_under(roots: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the tensors that a backward pass from `roots` would give a gradient."""
    nodes = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
        for earlier, _ in node.next_functions:
            if earlier and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
