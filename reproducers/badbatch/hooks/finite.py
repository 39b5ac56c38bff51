"""Checks many tensors for NaN and infinity, in one pass and with one wait for each device."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from badbatch.hooks import operators
from badbatch.integrations import sharding


def all_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Leaves out what holds no plain floats, such as a quantized weight, and others' shards."""
    groups = defaultdict(list)
    for tensor in tensors:
        tensor = None if tensor is None else sharding.local(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor is not None:
            values = tensor._values() if tensor.is_sparse else tensor
            is_plain = values.layout is torch.strided and not values.is_meta
            if is_plain and values.is_floating_point() and values.element_size() > 1:
                groups[values.device, values.dtype].append(values)
    with torch.no_grad(), operators.paused():
        return all(map(_are_finite, groups.values()))


def _are_finite(tensors: list[torch.Tensor]) -> bool:
    totals = torch._foreach_norm(tensors) if tensors[0].is_cuda else [x.sum() for x in tensors]
    # A total can overflow by itself, so only a finite one is proof.
    return bool(torch.stack(totals).isfinite().all()) or all(x.isfinite().all() for x in tensors)
