"""Takes a model out of `DataParallel`, `DistributedDataParallel`, DeepSpeed and `torch.compile`."""

from typing import Any

import torch
from torch import nn

from badbatch.hooks import compiling
from badbatch.integrations import accelerate, deepspeed

PARALLEL, COMPILED = "module", "_orig_mod"  # what each adds to the names in a `state_dict`


def unwrapped(model: Any) -> Any:
    """Returns the model inside any wrappers, which are left unchanged."""
    is_torchs = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if is_torchs or deepspeed.is_engine(model):
        return unwrapped(model.module)
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    return unwrapped(children[COMPILED]) if list(children) == [COMPILED] else model


def compiled_parts(model: Any) -> dict[str, dict[str, Any]]:
    """Returns the options of each compiled module, by its path once unwrapped: "model.encoder"."""
    found, seen = {}, set()
    pending = [("model", model)] if isinstance(model, nn.Module) else []
    for path, module in pending:
        if (options := compiling.options_of(module)) is not None:
            found[path] = options
        is_wrapper = unwrapped(module) is not module
        children = [(name, x) for name, x in module.named_children() if id(x) not in seen]
        seen |= {id(x) for _, x in children}
        pending += [(path if is_wrapper else f"{path}.{name}", x) for name, x in children]
    return found


def unwrap_parts(model: Any) -> None:
    """Unwraps each submodule in place. Do not call it on a model that is still being trained."""
    if not isinstance(model, nn.Module):
        return
    for stub, weight in list(accelerate.offloaded_weights(model)):
        torch.utils.swap_tensors(stub, weight)
    for module in list(model.modules()):
        accelerate.remove_hook(module)
        for name, part in list(module.named_children()):
            if (inner := unwrapped(part)) is not part:
                setattr(module, name, inner)
