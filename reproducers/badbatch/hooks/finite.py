"""Checks many tensors for NaN and infinity, in one pass and with one wait for each device."""

import functools
import math
from collections.abc import Iterable

import torch

from badbatch.hooks import operators
from badbatch.integrations import sharding

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def all_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Checks the tensors of plain floats, so no quantized weight, and only this rank's shards."""
    groups: dict[torch.device, dict[torch.dtype, list[torch.Tensor]]] = {}
    for tensor in tensors:
        if type(tensor) not in _PLAIN and tensor is not None:
            tensor = sharding.local(tensor)
        if type(tensor) in _PLAIN and tensor is not None:
            values = tensor._values() if tensor.is_sparse else tensor
            if values.dtype in _FLOATS and values.layout is torch.strided and not values.is_meta:
                groups.setdefault(values.device, {}).setdefault(values.dtype, []).append(values)
    with torch.no_grad(), operators.paused():
        return all(_are_finite([*each.values()]) for each in groups.values())


def _are_finite(groups: list[list[torch.Tensor]]) -> bool:
    # A total can overflow by itself, so only a finite one is proof.
    total = functools.reduce(
        torch.add, (torch.stack(_totals(each)).float().sum() for each in groups)
    )
    return math.isfinite(total) or all(x.isfinite().all() for xs in groups for x in xs)


def _totals(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if not tensors[0].is_cuda:
        return [each.sum() for each in tensors]
    is_half = tensors[0].dtype is torch.float16
    return [*torch._foreach_norm(tensors, 2, torch.float32 if is_half else None)]
