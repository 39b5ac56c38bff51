"""Accelerate: takes out what it puts on a model, for `device_map` and for mixed precision.

That would hide the layer and the line that fail, and may read weights from a folder of the run.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_ADDED = ("_hf_hook", "_old_forward", "forward", "to", "cuda", "hf_device_map")


def has_autocast(module: nn.Module) -> bool:
    """Returns whether autocast has been put around `forward`. That cannot be pickled."""
    return "_original_forward" in vars(module) and "forward" in vars(module)


def remove_autocast(module: nn.Module) -> None:
    if has_autocast(module):
        del vars(module)["forward"], vars(module)["_original_forward"]


def remove_hook(module: nn.Module) -> None:
    if "_hf_hook" in vars(module):
        for name in _ADDED:
            vars(module).pop(name, None)


def offloaded_weights(model: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each meta tensor that stands for an offloaded weight, with that weight."""
    for module in model.modules():
        for hook in _hooks(vars(module).get("_hf_hook")):
            if getattr(hook, "offload", False):
                deep = {"recurse": hook.place_submodules}
                for name, stub in (*module.named_parameters(**deep), *module.named_buffers(**deep)):
                    if stub.is_meta:
                        yield stub, _like(stub, hook.weights_map[name])


def _hooks(hook: Any) -> list[Any]:
    return [x for each in hook.hooks for x in _hooks(each)] if hasattr(hook, "hooks") else [hook]


def _like(stub: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(stub, nn.Parameter)
    return nn.Parameter(values.detach(), stub.requires_grad) if is_parameter else values
