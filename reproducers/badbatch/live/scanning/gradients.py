"""Checks the gradients of a backward pass, and then takes them back."""

from collections.abc import Iterable

import torch

from badbatch.hooks.finite import all_finite


def leaves_of(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that a backward pass from `roots` gives gradients to."""
    nodes = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def were_finite(leaves: Iterable[torch.Tensor]) -> bool:
    """Returns whether the gradients are finite, and leaves zeros in their place.

    A script may then clip, scale or log them, and an update that it computes itself does nothing.
    """
    gradients = [*{id(x): x.grad for x in leaves if x.grad is not None}.values()]
    is_finite = all_finite(gradients)
    for gradient in gradients:
        gradient.detach().zero_()
    return is_finite
