"""Runs a step that is about to be saved once more, to see that it holds the failure.

The script may go on afterwards, so the rerun shares the model's weights and changes nothing.
"""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from badbatch.bundle.load import assemble
from badbatch.bundle.step import source
from badbatch.guards.block import guard
from badbatch.hooks import internals, updates
from badbatch.live.capturing import host_copies, ranks
from badbatch.live.capturing.recorder import RecordedStep


def error_of(keys: Mapping[str, Any], recorded: RecordedStep) -> Exception | None:
    """Returns what the step raises. Its tensors must be those that `stand_in` gives."""
    device = "cuda" if recorded.cuda_rng_states else "cpu"
    gradients = torch.set_grad_enabled(bool(keys.get("backward")))
    try:
        with gradients, same_draws_afterwards(), ranks.alone(), updates.withheld(), guard():
            torch.set_rng_state(keys["rng_state"])
            for index, state in recorded.cuda_rng_states.items():
                torch.cuda.set_rng_state(state, index)
            step = assemble(keys)
            source.execute(source.calling(step, device), step)
    except Exception as error:
        return error
    return None


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy on the device that it came from; of a weight, an alias with no gradient."""
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return tensor
    gpu = host_copies.gpu_of(tensor)  # a small buffer was kept on the host
    return tensor.detach().to(tensor.device if gpu is None else f"cuda:{gpu}", copy=True)


def is_sharded(model: nn.Module) -> bool:
    """Returns whether the model cannot run without the other ranks."""
    classes = (each for module in model.modules() for each in type(module).__mro__)
    return any(each.__module__.startswith("torch.distributed") for each in classes) or not all(
        map(internals.has_values, model.parameters())
    )


@contextlib.contextmanager
def same_draws_afterwards() -> Iterator[None]:
    """Restores the generators of torch, NumPy and Python."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if host_copies.device_is_dead() else internals.gpus_in_use()):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
