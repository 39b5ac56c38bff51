"""Records the operators of a step, up to the one that fails, with what each has read."""

import linecache
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from badbatch.batch.nested import map_tensors, tensors_in
from badbatch.hooks import internals
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import Site, place_of, stack
from badbatch.replay.slicing.program import Operation, Program, Value

MAX_OPERATIONS = 400  # the latest that the failing call depends on; earlier ones become constants
MAX_FLOATS, MAX_INTEGERS = 1 << 18, 1 << 22  # a larger tensor is recorded without its values
MAX_BYTES = 256 << 20  # of all copies

View = tuple[Any, ...]


@dataclass
class _Storage:
    views: dict[View, tuple[Value, int]] = field(default_factory=dict)  # with the writes by then
    writes: list[Value] = field(default_factory=list)


@dataclass
class Recording:
    site: Callable[[], Site]
    weights: Mapping[int, str]  # names, by the address of their storage
    _operations: list[Operation] = field(default_factory=list)
    _storages: "weakref.WeakKeyDictionary[Any, _Storage]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _code: dict[str, str] = field(default_factory=dict)  # by line; in backward it is off the stack
    _bytes: int = 0

    def add_leaf(self, path: str, tensor: Tensor) -> None:
        self._set(tensor, replace(self._copied(tensor), name=path, in_batch=True))

    def reading(self, call: Call) -> Operation | None:
        """Returns the call with its arguments as they are now, or None if one has no values."""
        arguments = (call.args, _essential(call.kwargs))
        is_plain = isinstance(call.operator, internals.Operator)
        if not (is_plain and all(map(internals.has_values, tensors_in(arguments)))):
            return None
        args, kwargs = map_tensors(self.value_of, arguments)
        line = self.site().line or ""
        if line not in self._code:
            place = place_of((frame.f_code.co_filename, number) for frame, number in stack())
            self._code[line] = linecache.getline(*place).strip() if place else ""
        operation = Operation(call.operator, args, kwargs, line=line, code=self._code[line])
        return replace(operation, recorded_shapes=tuple(each.shape for each in operation.inputs))

    def add(self, operation: Operation | None, result: Any) -> None:
        """Takes what `reading` returned before the call ran, and the call's result."""
        results = list(tensors_in(result))
        if not (operation and operation.operator and all(map(internals.has_values, results))):
            return
        writes = internals.writes_in_place(operation.operator)
        if not writes and len(results) == 1 and self._current(results[0]):
            return  # the same view as before, as from `detach`
        outputs = tuple(replace(self._copied(each), made_by=operation.name) for each in results)
        for tensor, value in zip(results, outputs, strict=True):
            self._set(tensor, value, is_write=writes)
        if _can_be_replayed(operation.operator):  # or else its results are constants
            several = not isinstance(result, Tensor)
            self._operations.append(replace(operation, outputs=outputs, returns_several=several))

    def program(self, failing: Operation) -> Program:
        ran = (*self._operations, failing)
        latest = {each.line: each for each in ran}
        needed = Program.of(ran).operations[-MAX_OPERATIONS:]
        return Program.of(tuple(replace(x, ends_line=latest[x.line] is x) for x in needed))

    def value_of(self, tensor: Tensor) -> Value:
        if value := self._current(tensor):
            return value
        name = self.weights.get(tensor.untyped_storage().data_ptr(), "")
        storage, value = self._storage(tensor), replace(self._copied(tensor), name=name)
        if earlier := storage.views.get(_view(tensor)):  # since written, through another view
            value = replace(value, made_by="an assignment")
            writes = storage.writes[earlier[1] :]
            self._operations.append(Operation(None, (earlier[0], *writes), {}, (value,)))
        self._set(tensor, value)
        return value

    def _current(self, tensor: Tensor) -> Value | None:
        storage = self._storage(tensor)
        value, writes = storage.views.get(_view(tensor), (None, 0))
        return value if writes == len(storage.writes) else None

    def _set(self, tensor: Tensor, value: Value, is_write: bool = False) -> None:
        storage = self._storage(tensor)
        if is_write:
            storage.writes.append(value)
        storage.views[_view(tensor)] = value, len(storage.writes)

    def _storage(self, tensor: Tensor) -> _Storage:
        return self._storages.setdefault(tensor.untyped_storage(), _Storage())

    def _copied(self, tensor: Tensor) -> Value:
        is_float = tensor.is_floating_point()
        has_room = self._bytes < MAX_BYTES or tensor.numel() <= 1024
        if not (has_room and tensor.numel() <= (MAX_FLOATS if is_float else MAX_INTEGERS)):
            return Value(tuple(tensor.shape), tensor.dtype, None)
        self._bytes += tensor.nbytes
        return Value(tuple(tensor.shape), tensor.dtype, tensor.detach().to("cpu", copy=True))


def _view(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _can_be_replayed(operator: internals.Operator) -> bool:
    """A draw needs its generator, and an operator outside `aten` its library."""
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return operator.namespace == "aten" and not (is_random and "attention" not in str(operator))


def _essential(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keywords that say where a tensor lives, or repeat a default."""
    placing = ("device", "pin_memory", "non_blocking", "generator")
    defaults = (None, torch.strided, torch.preserve_format)
    return {
        name: value
        for name, value in kwargs.items()
        if name not in placing and not any(value is each for each in defaults)
    }
