"""Stands in for a backward pass, which takes most of a step's time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from badbatch.hooks import internals


class Graph:
    """What a backward pass from `roots` would go through."""

    def __init__(self, roots: Iterable[torch.Tensor]) -> None:
        self._nodes = [root.grad_fn for root in roots if root.grad_fn]
        seen = set(self._nodes)
        for node in self._nodes:
            for earlier, _ in node.next_functions:
                if earlier and earlier not in seen:
                    seen.add(earlier)
                    self._nodes.append(earlier)
        self.leaves = [node.variable for node in self._nodes if hasattr(node, "variable")]

    def free(self) -> None:
        """Frees the activations as backward would, or a kept loss would hold on to all of them."""
        for node in self._nodes:
            internals.drop_saved_tensors(node)


class ZeroGradients:
    """Gives zeros to the leaves of a graph, since a script may clip, scale or log its gradients."""

    def __init__(self) -> None:
        self._zeros: Any = WeakIdKeyDictionary()

    def give(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if (zeros := self._zeros.get(leaf)) is None:
                zeros = self._zeros[leaf] = torch.zeros_like(leaf)
            leaf.grad = zeros
