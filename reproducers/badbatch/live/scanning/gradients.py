"""Checks the gradients of a backward pass, and then takes them back."""

from collections.abc import Iterable

import torch

from badbatch.hooks.finite import all_finite


def were_finite(leaves: Iterable[torch.Tensor]) -> bool:
    """Returns whether the gradients are finite, and leaves zeros in their place.

    A script may then clip, scale or log them, and an update that it computes itself does nothing.
    """
    gradients = [*{id(x): x.grad for x in leaves if x.grad is not None}.values()]
    is_finite = all_finite(gradients)
    for gradient in gradients:
        gradient.detach().zero_()
    return is_finite
