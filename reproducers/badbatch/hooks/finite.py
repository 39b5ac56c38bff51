"""Checks many tensors for NaN and infinity, in one pass and with one wait for each device."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from badbatch.hooks import operators
from badbatch.integrations import sharding

MAX_JOINED = 8192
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
    add_up: Callable[..., Any] = _sum_on_host if groups[0][0].is_cpu else _sum_of_norms
    total = functools.reduce(operator.add, map(add_up, groups))
    # A total can overflow by itself, so only a finite one is proof.
    return math.isfinite(total) or all(x.isfinite().all() for xs in groups for x in xs)


def _sum_on_host(tensors: list[torch.Tensor]) -> float:
    """Joins biases and the like, since a call costs as much as adding thousands of values."""
    short: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for each in tensors:
        (short if each.ndim == 1 and each.numel() <= MAX_JOINED else others).append(each)
    return sum(each.sum().item() for each in ([*others, torch.cat(short)] if short else others))


def _sum_of_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    is_half = tensors[0].dtype is torch.float16
    norms = torch._foreach_norm(tensors, 2, torch.float32 if is_half else None)
    return torch.stack(norms).float().sum()
