"""DeepSpeed: takes a model out of its engine, with the parts of its weights that this rank has."""

from typing import Any

import torch
from torch import nn

from badbatch.integrations.offers import is_instance

_ADDED = (
    "ds_",
    "pre_bwd_fn",
    "post_bwd_fn",
    "_z3_leaf",
    "_external_params",
    "_original_parameters",
)


def is_engine(value: Any) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_managed(tensor: torch.Tensor) -> bool:
    """Returns whether ZeRO has hung its own objects on the weight, which cannot be pickled."""
    return "_hp_mapping" in vars(tensor) or is_partitioned(tensor)


def is_partitioned(tensor: torch.Tensor) -> bool:
    return "ds_tensor" in vars(tensor)


def with_own_part(weight: Any) -> torch.Tensor:
    """Returns the whole tensor on the host, with zeros where other ranks hold its values."""
    if not is_partitioned(weight) or weight.numel():
        whole: torch.Tensor = weight.detach().to("cpu", copy=True)
        return whole
    own, flat = weight.ds_tensor, torch.zeros(weight.ds_numel, dtype=weight.dtype)
    part = flat[torch.distributed.get_rank(weight.ds_process_group) * own.numel() :][: own.numel()]
    part.copy_(own[: len(part)])
    return flat.view(weight.ds_shape)


def remove_traces(module: nn.Module) -> None:
    state = vars(module)
    for name in [x for x in state if x.startswith(_ADDED)] if "ds_id" in state else ():
        del state[name]
