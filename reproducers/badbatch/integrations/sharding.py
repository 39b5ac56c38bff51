"""FSDP2 and tensor parallelism: makes a plain model of one whose weights are `DTensor`s.

A rank that has failed cannot wait for a collective, so it uses only the shards that it has.
"""

import sys
from typing import Any

import torch
from torch import nn


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    own: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
    return own


def with_own_shard(sharded: Any) -> torch.Tensor:
    """Returns the whole tensor on the host, with zeros where other ranks hold its values."""
    whole = part = torch.zeros(sharded.shape, dtype=sharded.dtype)
    mesh = sharded.device_mesh
    for number, placement in enumerate(sharded.placements):
        if placement.is_shard():
            size = -(-part.shape[placement.dim] // mesh.size(number))
            at = mesh.get_local_rank(number)
            part = part[(*[slice(None)] * placement.dim, slice(at * size, (at + 1) * size))]
    if part.shape == (own := local(sharded)).shape:
        part.copy_(own)
    is_weight = isinstance(sharded, nn.Parameter)
    return nn.Parameter(whole, sharded.requires_grad) if is_weight else whole


def plain_class(module: nn.Module) -> type[nn.Module]:
    """`fully_shard` gives a module a class of its own, with the user's as the last base."""
    bases = type(module).__bases__
    return bases[-1] if bases[1:] and _is_of_distributed(bases[0]) else type(module)


def remove_hooks(module: nn.Module) -> None:
    """Gives the module new tables of hooks, so that one which shared them is left as it is."""
    state = vars(module)
    for name in [x for x in state if x.endswith("_hooks") and isinstance(state[x], dict)]:
        own = ((key, x) for key, x in state[name].items() if not _is_of_distributed(x))
        state[name] = type(state[name])(own)
    for name in [name for name in state if name.startswith("__composable_api")]:
        del state[name]


def _is_of_distributed(value: Any) -> bool:
    function = getattr(value, "hook", getattr(value, "func", value))
    return str(getattr(function, "__module__", "")).startswith("torch.distributed")
