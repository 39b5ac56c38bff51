"""Keeps the state that a model had before a step, and rebuilds a model in that state."""

import copy
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from badbatch.batch.nested import map_leaves
from badbatch.bundle.wrappers import unwrapped
from badbatch.hooks import internals
from badbatch.integrations import accelerate, sharding
from badbatch.live import host_copies

MAX_ITEMS = 1024  # a longer list or dict is a table, such as a vocabulary, and no state
MAX_DEPTH = 3
_SCALARS = frozenset({bool, int, float, str, type(None)})
_UNCHANGING = frozenset(vars(nn.Module())) - {internals.BUFFERS}  # parameters, children and hooks


@dataclass(frozen=True)
class _NotHeld:
    """Stands for a large GPU tensor, which a step may replace and so free."""

    identity: int
    blank: torch.Tensor  # like it, with no values


class ModelState:
    """Each module's mode, attributes and small buffers: all that a forward pass may change.

    It keeps no GPU memory in use. So it is emptied when the script lets go of the model.
    """

    def __init__(self, model: nn.Module) -> None:
        kept = [(None if x is model else x, _attributes(x)) for x in internals.modules_of(model)]
        self._attributes, self._model = kept, weakref.ref(model, lambda _: kept.clear())

    @property
    def is_alive(self) -> bool:
        return self._model() is not None

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    def rebuilt(self, placed: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
        """Returns a new model in this state. `placed` says what stands for each tensor."""
        modules = [(self.model if x is None else x, kept) for x, kept in self._attributes]
        plain = [each for each in modules if not isinstance(each[0], torch.jit.ScriptModule)]
        held: dict[int, Any] = {}
        for value in (value for module, _ in plain for value in vars(module).values()):
            _within(lambda leaf: held.setdefault(id(leaf), leaf), value)
        twins: dict[int, Any] = {
            id(module): object.__new__(sharding.plain_class(module)) for module, _ in plain
        }
        offloaded = {id(stub): x for stub, x in accelerate.offloaded_weights(self.model)}

        def twin(value: Any) -> Any:
            if isinstance(value, _NotHeld):
                now = held.get(value.identity)
                is_there = isinstance(now, torch.Tensor) and now.shape == value.blank.shape
                value = now if is_there else value.blank
            if isinstance(value, nn.Module):
                return twins.get(id(unwrapped(sharding.inside_wrapper(value))), value)
            if isinstance(value, types.MethodType) and id(value.__self__) in twins:
                return types.MethodType(value.__func__, twin(value.__self__))
            if isinstance(value, torch.Tensor) and id(value) not in twins:
                # Once, so that tied weights stay tied.
                twins[id(value)] = placed(offloaded.get(id(value), value))
            return twins.get(id(value), value)

        for module, attributes in plain:
            state = vars(twins[id(module)])
            state.update({name: _within(twin, value) for name, value in attributes.items()})
            accelerate.remove_autocast(twins[id(module)])
            accelerate.remove_hook(twins[id(module)])
            sharding.remove_traces(twins[id(module)])
        for handle in sharding.flat_weights(self.model):
            sharding.unflatten(handle, twins, placed, host_copies.like)
        model: nn.Module = twin(self.model)
        return model


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Returns a copy of the module's attributes. It runs before each step, so must be quick."""
    attributes = vars(module).copy()
    for name in attributes.keys() - _UNCHANGING:
        value = attributes[name]
        kind = type(value)
        if kind in _SCALARS or (kind is tuple and _SCALARS.issuperset(map(type, value))):
            continue
        if name == internals.BUFFERS and kind is dict:
            attributes[name] = {key: _kept(buffer) for key, buffer in value.items()}
        else:
            attributes[name] = _within(_kept, value)
    return attributes


def _kept(value: Any) -> Any:
    if type(value) is not torch.Tensor:
        return copy.copy(value) if type(value) is set else value
    if host_copies.is_large_on_gpu(value):
        return _NotHeld(id(value), host_copies.without_values(value))
    if not host_copies.is_small(value):
        return value
    return value.clone() if value.is_cpu and not value.requires_grad else host_copies.copied(value)


def _within(change: Callable[[Any], Any], attribute: Any) -> Any:
    return map_leaves(change, attribute, MAX_DEPTH, MAX_ITEMS)
