"""Pieces of a step that reproducers embed as source. They may use nothing of badbatch."""

import random
import sys
from typing import Any

import torch


def seed_everything(seed: int, rng_state: Any = None) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if rng_state is not None:
        torch.set_rng_state(rng_state)


def loss_in(result: Any) -> Any:
    """What to run backward from: a `loss` field, or else the sum of all that has a gradient."""
    if isinstance(result, torch.Tensor):
        return result.sum() if result.requires_grad else 0
    if hasattr(result, "keys"):
        result = [result["loss"]] if result.get("loss") is not None else list(result.values())
    elif hasattr(result, "__dataclass_fields__"):
        return loss_in(vars(result))
    return sum(map(loss_in, result)) if isinstance(result, list | tuple) else 0
