"""Lists the objects that a pickle would hold, each with its parts.

Objects are taken apart as `pickle` takes them, so what `__getstate__` leaves out is not seen, and
nothing that would be written is missed.
"""

import enum
import functools
import numbers
import types
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from badbatch.bundle.storages import hides_values
from badbatch.bundle.user_code.pickling import Pickler, globals_read, is_found_by_name
from badbatch.hooks import internals


class Slot(NamedTuple):
    """Where a part sits in the object that holds it."""

    kind: Literal[
        "attribute",
        "item",  # of a list, tuple or set
        "entry",  # a value of a dict
        "key",  # a key of a dict, if it is an object
        "global",  # of a function that is pickled by value
        "code",  # makes the object what it is: a closure's cell, a partial's function, a base class
        "state",  # in a layout that only the object's own class knows
        "storage",  # what a view's storage holds besides the view
    ]
    key: Any = None


Parts = dict[Slot, Any]

NUMBERS = (numbers.Number, np.number)
CONSTANTS = (
    *(type(None), bool, np.bool_, enum.Enum, np.dtype, torch.dtype, torch.device),
    *(types.ModuleType, types.CodeType),
)

SEQUENCES = (list, tuple, set, frozenset)
_CALLABLE_WRAPPERS = (types.MethodType, property, staticmethod, classmethod)
_MADE_WITH_CLASS = (types.MemberDescriptorType, types.GetSetDescriptorType)
CLASS_HEADER = ("__module__", "__qualname__", "__doc__", "__slots__", "__annotations__")
_HEAP_TYPE = 1 << 9  # in `type.__flags__`: the class is not built into Python


class ObjectGraph:
    """All objects under `root`, each with its parts."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.objects: dict[int, Any] = {}  # holding them keeps their ids from being used again
        self.reduced: dict[int, tuple[Any, ...]] = {}  # what `__reduce_ex__` returned
        self._parts: dict[int, Parts] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        pending = [root]
        while pending:
            if id(value := pending.pop()) in self.objects:
                continue
            self.objects[id(value)] = value
            self._parts[id(value)] = parts = self._take_apart(value)
            for part in parts.values():
                if not isinstance(part, (str, bytes, *NUMBERS, *CONSTANTS)):
                    self._holders[id(part)].append(id(value))
                    pending.append(part)

    def parts(self, value: Any) -> Parts:
        return self._parts.get(id(value), {})

    def with_holders(self, ids: Iterable[int]) -> set[int]:
        """Returns these ids, and those of all objects that hold one of them, however indirectly."""
        found, pending = set[int](), list(ids)
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += self._holders.get(each, ())
        return found

    def is_named(self, value: Any) -> bool:
        """Returns whether a pickle holds only the name of this class, function or singleton."""
        if isinstance(value, type | types.FunctionType):
            return _is_importable(value)
        if isinstance(value, types.BuiltinFunctionType):
            return isinstance(value.__self__, types.ModuleType | None)
        return self.reduced.get(id(value)) == ()

    def _take_apart(self, value: Any) -> Parts:
        if isinstance(value, torch.Tensor):
            parts = _slots("attribute", vars(value)) if internals.has_values(value) else {}
            return parts | ({Slot("storage"): None} if hides_values([value]) else {})
        if isinstance(value, np.ndarray) or torch.is_storage(value) or self.is_named(value):
            return {}
        if type(value) in SEQUENCES:
            return {} if is_number_list(value) else _slots("item", dict(enumerate(value)))
        if type(value) is dict:
            return _entries(value)
        if isinstance(value, types.CellType):
            return {} if value == types.CellType() else {Slot("attribute", ""): value.cell_contents}
        if isinstance(value, types.FunctionType):
            return _function_parts(value)
        if isinstance(value, type):
            return _class_parts(value)
        if type(value) is functools.partial:
            called = {"func": value.func, "args": value.args, "keywords": value.keywords}
            return _slots("code", called) | _slots("attribute", vars(value))
        return self._reduced_parts(value)

    def _reduced_parts(self, value: Any) -> Parts:
        try:
            reducer = Pickler.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return {}  # it cannot be pickled, and can only go as a whole
        if isinstance(reduced, str):
            self.reduced[id(value)] = ()
            return {}
        self.reduced[id(value)] = (*reduced, None, None, None)[:5]
        _, arguments, state, items, entries = self.reduced[id(value)]
        parts = _slots("item", dict(enumerate(items or ()))) | _entries(dict(entries or ()))
        for number, argument in enumerate(arguments):
            if isinstance(argument, type) or isinstance(value, _CALLABLE_WRAPPERS):
                parts[Slot("code", number)] = argument
            elif isinstance(value, tuple) and hasattr(value, "_fields"):
                parts[Slot("attribute", value._fields[number - 1])] = argument
            else:
                parts[Slot("state", number)] = argument
        if (attributes := _attributes_in(value, state)) is None:
            return parts | {Slot("state"): state}
        return parts | _slots("attribute", attributes)


def is_number_list(value: Any) -> bool:
    """Returns whether it is a list, tuple or set of numbers, which has no parts, like a tensor."""
    return type(value) in SEQUENCES and all(isinstance(item, NUMBERS) for item in value)


def _slots(kind: Any, parts: Mapping[Any, Any]) -> Parts:
    return {Slot(kind, key): part for key, part in parts.items()}


def _entries(mapping: Mapping[Any, Any]) -> Parts:
    keys = {key: key for key in mapping if not isinstance(key, (str, bytes, *NUMBERS, *CONSTANTS))}
    return _slots("entry", mapping) | _slots("key", keys)


def _is_importable(value: type | types.FunctionType) -> bool:
    return is_found_by_name(value) or (isinstance(value, type) and not value.__flags__ & _HEAP_TYPE)


def _function_parts(function: types.FunctionType) -> Parts:
    code, scope = function.__code__, function.__globals__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    parts = _slots("code", cells) | _slots("attribute", defaults | vars(function))
    return parts | {Slot("global", name): scope[name] for name in globals_read(code) & scope.keys()}


def _class_parts(kind: type) -> Parts:
    members = {
        name: member
        for name, member in vars(kind).items()
        if name not in (*CLASS_HEADER, "_abc_impl") and not isinstance(member, _MADE_WITH_CLASS)
    }
    return _slots("code", dict(enumerate(kind.__bases__))) | _slots("attribute", members)


def _attributes_in(value: Any, state: Any) -> dict[str, Any] | None:
    """Returns the attributes in a pickle's state, or None if it has a layout of its own."""
    if not isinstance(getattr(type(value), "__setstate__", None), types.FunctionType | None):
        return None  # compiled code may crash on a state that it did not write
    groups = state if type(state) is tuple and len(state) == 2 else (state,)  # `__dict__`, slots
    if not all(isinstance(group, dict | None) for group in groups):
        return None
    return {name: part for group in groups for name, part in (group or {}).items()}
