"""Puts a model back as it was, so that every trial starts from the same state.

`state_dict` is not enough: a cache's cursor is a plain attribute, and may be anywhere.
"""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from badbatch.bundle.step.runtime import reachable
from badbatch.hooks import internals

SMALL_BYTES = 1 << 20  # always restored: batch norm writes its statistics with no new version

Undo = Callable[[], object]


class Snapshot:
    def __init__(self, roots: Iterable[Any], copy_weights: bool) -> None:
        """Without `copy_weights`, large parameters are only watched, which saves their memory."""
        self._undo: list[Undo] = []
        self._watched: list[tuple[torch.Tensor, int]] = []
        for value in reachable(list(roots)):
            if not isinstance(value, torch.Tensor):
                self._undo += filter(None, [_undo_for(value)])
            elif internals.has_values(value) and value.is_leaf:
                self._undo.append(partial(setattr, value, "grad", None))
                is_weight = isinstance(value, torch.nn.Parameter) and value.nbytes > SMALL_BYTES
                if is_weight and not copy_weights:
                    self._watched.append((value, internals.version_of(value)))
                else:
                    self._undo.append(_undo_writes(value, always=copy_weights))

    @classmethod
    def of_buffers(cls, model: torch.nn.Module) -> "Snapshot":
        """Covers only the values of the buffers, for a model that its script goes on using."""
        snapshot = cls((), copy_weights=False)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if internals.has_values(buffer):
                    saved = buffer.detach().to("cpu", copy=True)
                    snapshot._undo.append(partial(_refill_buffer, module, name, saved))
        return snapshot

    def restore(self) -> bool:
        """Puts all back. False if a weight with no copy has changed: that takes a new process."""
        for undo in self._undo:
            undo()
        return all(internals.version_of(tensor) == version for tensor, version in self._watched)


def _undo_writes(tensor: torch.Tensor, always: bool) -> Undo:
    data, version = tensor.data, internals.version_of(tensor)
    saved = data.to("cpu", copy=True)  # a GPU may have no room for the weights twice
    expanded = 0 in data.stride()  # cannot be written, so it cannot have changed

    def undo() -> None:
        nonlocal version
        if not tensor.is_set_to(data):
            tensor.data = data
        changed = always or saved.nbytes <= SMALL_BYTES or internals.version_of(tensor) != version
        if changed and not expanded:
            data.copy_(saved)
        version = internals.version_of(tensor)

    return undo


def _undo_for(value: Any) -> Undo | None:
    if type(value).__module__ in ("builtins", "collections"):
        if isinstance(value, dict | set):
            return partial(_refill, value, value.update, copy.copy(value))
        if isinstance(value, list | deque):
            return partial(_refill, value, value.extend, list(value))
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _refill_buffer(module: torch.nn.Module, name: str, saved: torch.Tensor) -> None:
    now = getattr(module, name, None)  # the step may have put another tensor in its place
    if torch.is_tensor(now) and (now.shape, now.dtype) == (saved.shape, saved.dtype):
        with torch.inference_mode():
            now.data.copy_(saved)  # a backward pass that is still to come must see no write


def _refill(container: Any, add: Callable[[Any], None], contents: Any) -> None:
    container.clear()
    add(contents)
