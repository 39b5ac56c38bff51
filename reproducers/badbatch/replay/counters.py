"""Finds the model's counters: the whole numbers in it that a step changes, such as a cursor."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from badbatch.hooks import internals
from badbatch.hooks.observer import unobserved


@contextlib.contextmanager
def noting_counters(model: Any, counters: dict[str, int]) -> Iterator[None]:
    """Adds to `counters` each that the block changes, with the value that it had before."""
    before = dict(_whole_numbers(model))
    try:
        yield
    finally:
        changed = (name for name, now in _whole_numbers(model) if before.get(name, now) != now)
        counters.update({name: before[name] for name in changed})


def _whole_numbers(model: Any) -> list[tuple[str, int]]:
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    with unobserved():
        return [
            (f"{path}.{name}".lstrip("."), int(value))
            for path, module in modules
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
            if _is_whole_number(value) and name != "num_batches_tracked"
        ]


def _is_whole_number(value: Any) -> bool:
    if not torch.is_tensor(value):
        return type(value) is int
    is_integer = value.dtype in (torch.int64, torch.int32)
    return is_integer and value.numel() == 1 and internals.has_values(value)
