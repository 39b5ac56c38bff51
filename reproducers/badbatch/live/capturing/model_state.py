"""Keeps the state that a model had before a step, and rebuilds a model in that state."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from badbatch.batch.nested import map_leaves
from badbatch.bundle.step.snapshot import SMALL_BYTES
from badbatch.bundle.wrappers import unwrapped
from badbatch.hooks import internals
from badbatch.integrations import accelerate, lightning, sharding
from badbatch.live import host_copies
from badbatch.live.host_copies import Copy

MAX_ITEMS = 1024  # a longer list or dict is a table, such as a vocabulary, and no state
MAX_DEPTH = 3
_SCALARS = frozenset({bool, int, float, str, type(None)})
_TABLES = frozenset(vars(nn.Module())) - {"training"}  # of parameters, buffers, children and hooks

_Values = dict[str, Any]  # by name


@dataclass(frozen=True)
class _NotHeld:
    """Stands for a large GPU tensor, which a step may replace and so free."""

    identity: int
    blank: torch.Tensor  # like it, with no values


class ModelState:
    """Each module's mode, attributes and buffers: all that a forward pass may change.

    It keeps no GPU memory in use. So it is emptied when the script lets go of the model.
    """

    def __init__(self, model: nn.Module, moving: Container[int] = (), sums: bool = False) -> None:
        """Large buffers are copied only for the modules whose ids are in `moving`.

        The others are watched. With `sums`, even a write through `.data` shows.
        """
        self._parcel, self._sums = host_copies.Parcel(), sums
        self._watched: list[tuple[weakref.ref[nn.Module], str, tuple[object, ...]]] = []
        # A container for each module would have Python collect the whole heap every few hundred
        # steps. So one list has them all: a module, its buffers, its attributes' names, and those.
        flat: list[Any] = []
        with torch.no_grad():
            for module in internals.modules_of(model):
                own, buffers = vars(module), internals.buffers_of(module)
                names = _attribute_names(*own)
                kept = self._kept_buffers(module, buffers, id(module) in moving) if buffers else ()
                flat += None if module is model else module, kept, names
                for name in names:
                    kind = type(value := own[name])
                    is_fixed = kind in _SCALARS or (kind is tuple and _are_scalars(value))
                    flat.append(value if is_fixed else _within(self._kept, value))
            self._parcel.send()
        self._flat, self._model = flat, weakref.ref(model, lambda _: flat.clear())
        self.method = lightning.redirected_method(sharding.inside_wrapper(model))

    def lost_buffers(self) -> list[tuple[nn.Module, str]]:
        """Returns the buffers that have changed since, and have no copy."""
        return [
            (module, name)
            for ref, name, sign in self._watched
            if (module := ref())
            and _sign(_entry(internals.buffers_of(module), name), self._sums) != sign
        ]

    def restore(self) -> None:
        """Puts the model's own buffers, tensors and counters back."""
        host_copies.wait_for_device()
        for module, buffers, attributes in self._unpacked():
            for name, kept in buffers.items():
                _put_back(internals.buffers_of(module), name, kept)
            for name, kept in attributes.items():
                _put_back(vars(module), name, kept)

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
        plain = [x for x in self._unpacked() if not isinstance(x[0], torch.jit.ScriptModule)]
        held: dict[int, Any] = {}
        copies: dict[int, torch.Tensor] = {}
        for value in (value for module, *_ in plain for value in vars(module).values()):
            _within(lambda leaf: held.setdefault(id(leaf), leaf), value)
        twins: dict[int, Any] = {
            id(module): object.__new__(sharding.plain_class(module)) for module, *_ in plain
        }
        offloaded = {id(stub): x for stub, x in accelerate.offloaded_weights(self.model)}

        def twin(value: Any) -> Any:
            if isinstance(value, Copy):
                if value.identity not in copies:  # once, so that shared buffers stay shared
                    copies[value.identity] = value.read()
                value = copies[value.identity]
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

        for module, buffers, attributes in plain:
            tables = {name: x for name, x in vars(module).items() if name in _TABLES}
            tables.update(_parameters=dict(tables["_parameters"].items()), _buffers=buffers)
            state = {name: _within(twin, value) for name, value in (tables | attributes).items()}
            vars(twins[id(module)]).update(state)
            accelerate.remove_autocast(twins[id(module)])
            accelerate.remove_hook(twins[id(module)])
            lightning.remove_redirection(twins[id(module)])
            sharding.remove_traces(twins[id(module)])
        for handle in sharding.flat_weights(self.model):
            sharding.unflatten(handle, twins, placed, host_copies.like)
        model: nn.Module = twin(self.model)
        return model

    def _unpacked(self) -> Iterator[tuple[nn.Module, _Values, _Values]]:
        """Yields each module, with the buffers and the attributes that it had."""
        flat = iter(self._flat)
        for module in flat:
            buffers, names = dict(next(flat)), next(flat)
            attributes = {name: next(flat) for name in names}
            yield self.model if module is None else module, buffers, attributes

    def _kept_buffers(self, module: nn.Module, buffers: Any, copies_large: bool) -> _Values:
        kept = {}
        for name, buffer in buffers.items():
            kept[name] = each = self._kept(buffer, copies_large)
            if type(each) is not Copy and isinstance(buffer, torch.Tensor):
                self._watched.append((weakref.ref(module), name, _sign(buffer, self._sums)))
        return kept

    def _kept(self, value: Any, copies_large: bool = False) -> Any:
        if type(value) is not torch.Tensor:
            return copy.copy(value) if type(value) is set else value
        if not internals.has_values(value) or value.is_quantized:
            return value
        if copies_large or value.nbytes <= SMALL_BYTES:
            return self._parcel.add(value)
        return _NotHeld(id(value), host_copies.without_values(value)) if value.is_cuda else value


def _are_scalars(values: tuple[Any, ...]) -> bool:
    return _SCALARS.issuperset(map(type, values))


@functools.lru_cache(maxsize=1024)
def _attribute_names(*names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name not in _TABLES)


def _entry(table: Any, name: str) -> Any:
    return table[name] if name in table else None  # noqa: SIM401, since TorchScript's has no `get`


def _sign(buffer: Any, sums: bool) -> tuple[object, ...]:
    if type(buffer) is not torch.Tensor or not internals.has_values(buffer) or buffer.is_quantized:
        return ()
    total = repr(buffer.sum().item()) if sums and buffer.element_size() > 1 else None
    return id(buffer), buffer.data_ptr(), internals.version_of(buffer), total


def _put_back(holder: Any, name: str, kept: Any) -> None:
    if type(kept) in (int, float):
        holder[name] = kept
    if not isinstance(kept, Copy) or (values := kept.read()).requires_grad:
        return
    now, gpu = _entry(holder, name), host_copies.gpu_of(values)
    # Another tensor in its place may be the script's own, such as its batch.
    if now is not None and id(now) == kept.identity and now.shape == values.shape:
        if not torch.equal(now.cpu(), values):  # an expanded one cannot be written to
            with torch.inference_mode():
                now.data.copy_(values)
    else:
        holder[name] = values if gpu is None else values.cuda(gpu)


def _within(change: Callable[[Any], Any], attribute: Any) -> Any:
    return map_leaves(change, attribute, MAX_DEPTH, MAX_ITEMS)
