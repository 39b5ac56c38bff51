"""FSDP and tensor parallelism: makes a plain model of one whose weights are spread over ranks.

A rank that has failed cannot wait for a collective, so it uses only the shards that it has.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from badbatch.integrations import deepspeed
from badbatch.integrations.offers import is_instance

_WRAPPED = "_fsdp_wrapped_module"


def is_sharded(tensor: Any) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    own: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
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
        part.copy_(own.detach())
    return whole


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Returns the user's class. `fully_shard` derives one of its own, with that as last base."""
    bases = type(module).__bases__
    return bases[-1] if bases[1:] and _is_of_distributed(bases[0]) else type(module)


def remove_traces(module: nn.Module) -> None:
    """Takes out the hooks and weights that sharding has added. A table is copied, not changed."""
    state = vars(module)
    for name in [x for x in state if x.endswith("_hooks") and isinstance(state[x], dict)]:
        own = ((key, x) for key, x in state[name].items() if not _is_of_distributed(x))
        state[name] = type(state[name])(own)
    for name in [name for name in state if name.startswith("__composable_api")]:
        del state[name]
    state["_parameters"] = {k: x for k, x in state["_parameters"].items() if k != "_flat_param"}
    deepspeed.remove_traces(module)


def _is_of_distributed(value: Any) -> bool:
    function = getattr(value, "hook", getattr(value, "func", value))
    return str(getattr(function, "__module__", "")).startswith(("torch.distributed", "deepspeed."))


def inside_wrapper(module: nn.Module) -> nn.Module:
    """Returns the module that FSDP 1 has wrapped, or any other as it is."""
    children = vars(module).get("_modules", ())  # that of TorchScript has no `get`
    return inside_wrapper(children[_WRAPPED]) if _WRAPPED in children else module


def plain_name(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != _WRAPPED)


def needs_other_ranks(model: nn.Module) -> bool:
    classes = (each for module in model.modules() for each in type(module).__mro__)
    return any(map(_is_of_distributed, classes)) or has_shards(model)


def has_shards(model: nn.Module) -> bool:
    in_parts = (is_sharded(x) or deepspeed.is_partitioned(x) for x in model.parameters())
    return bool(flat_weights(model)) or any(in_parts)


def flat_weights(model: nn.Module) -> list[Any]:
    """Returns FSDP 1's handles. Each has a rank's part of a module's weights, in a flat tensor."""
    handles = (vars(x).get("_handle") for x in model.modules() if inside_wrapper(x) is not x)
    return [each for each in handles if each is not None]


def unflatten(
    handle: Any,
    twins: Mapping[int, nn.Module],
    placed: Callable[[torch.Tensor], torch.Tensor],
    like: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """Gives each module's twin its weights back, with zeros where other ranks hold their values.

    `placed` copies a tensor to the host, and `like` makes values stand for a weight.
    """
    flat = handle.flat_param
    shard = placed(flat._local_shard).detach()
    whole = torch.zeros(shard.numel() * (handle.world_size if handle.uses_sharded_strategy else 1))
    start = handle.rank * shard.numel() if handle.uses_sharded_strategy else 0
    whole[start : start + shard.numel()] = shard
    sizes = flat._numels_with_padding
    parts = zip(whole[: sum(sizes)].split(sizes), flat._is_padding_mask, strict=True)
    values = (part for part, is_padding in parts if not is_padding)
    for info, shape, part in zip(flat._param_infos, flat._shapes, values, strict=True):
        weight = like(flat, part.view(shape).to(shard.dtype, copy=True))
        _set_weight(twins[id(info.module)], info.param_name, weight)
    for tied in flat._shared_param_infos:
        weight = getattr(twins[id(tied.prim_module)], tied.prim_param_name)
        _set_weight(twins[id(tied.module)], tied.param_name, weight)


def _set_weight(twin: nn.Module, name: str, weight: torch.Tensor) -> None:
    state = vars(twin)
    state["_parameters"] = state["_parameters"] | {name: weight}
    state.pop(name, None)
