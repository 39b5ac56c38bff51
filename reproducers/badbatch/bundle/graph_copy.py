"""Copies an object graph with some parts changed, and shares every object that is unchanged."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch

from badbatch.bundle.object_graph import CLASS_HEADER, SEQUENCES, ObjectGraph, Parts, Slot

Changes = Mapping[int, Parts]  # the new parts of each changed object, by its id

DELETED = object()  # the new value of an entry or a storage that is to go
BYTECODE = Slot("state", "__code__")  # no part of a function, but a change may replace it


class GraphCopy:
    """Copies the objects that hold a changed part. It calls the code that unpickling would."""

    def __init__(self, graph: ObjectGraph, changes: Changes) -> None:
        self._graph, self._changes = graph, changes
        self._changed = graph.with_holders(changes)
        self.copies: dict[int, Any] = {}  # by the id of the original

    def of(self, value: Any) -> Any:
        """Returns the copy of an object of the graph, or the object itself if nothing changed."""
        if id(value) not in self._changed or id(value) in self.copies:
            return self.copies.get(id(value), value)
        parts = self._graph.parts(value) | self._changes.get(id(value), {})
        # Making it and filling it are two steps, since its parts may refer back to it.
        made = self._make(value, parts)
        if id(value) not in self.copies:
            self.copies[id(value)] = made
            self._fill(value, made, parts)
        return self.copies[id(value)]

    def _make(self, value: Any, parts: Parts) -> Any:
        if isinstance(value, torch.Tensor):
            data = value.detach()
            return like(value, data.clone() if parts.get(Slot("storage")) is DELETED else data)
        if type(value) in (list, dict) or isinstance(value, types.CellType):
            return type(value)()
        if type(value) in SEQUENCES:
            return type(value)(self._copied("item", parts).values())
        code = self._copied("code", parts)
        if isinstance(value, types.FunctionType):
            cells = tuple(code.values()) or None
            bytecode = parts.get(BYTECODE, value.__code__)
            made = types.FunctionType(bytecode, {}, value.__name__, None, cells)
            made.__qualname__, made.__module__ = value.__qualname__, value.__module__
            return made
        if isinstance(value, type):
            header = {name: vars(value)[name] for name in CLASS_HEADER if name in vars(value)}
            header["__qualname__"] = value.__qualname__
            return type(value)(value.__name__, tuple(code.values()), header)
        if type(value) is functools.partial:
            return functools.partial(code["func"], *code["args"], **code["keywords"])
        make, arguments = self._graph.reduced[id(value)][:2]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return make(code[0], *(self.of(parts[Slot("attribute", f)]) for f in value._fields))
        given = self._copied("state", parts) | code
        return make(*(given[number] for number in range(len(arguments))))

    def _fill(self, value: Any, made: Any, parts: Parts) -> None:
        attributes = self._copied("attribute", parts)
        if isinstance(value, types.CellType):
            made.cell_contents = attributes[""]
        elif id(value) in self._graph.reduced:
            state = parts.get(Slot("state"), self._graph.reduced[id(value)][2])
            _set_state(made, _with(state, attributes) if attributes else self.of(state))
        else:
            for name, part in attributes.items():
                setattr(made, name, part)
        if isinstance(value, types.FunctionType):
            made.__globals__.update(self._copied("global", parts))
        if type(value) not in (tuple, set, frozenset):
            for item in self._copied("item", parts).values():
                made.append(item)
        for key, part in self._copied("entry", parts).items():
            made[self.of(key)] = part

    def _copied(self, kind: str, parts: Parts) -> dict[Any, Any]:
        chosen = {slot.key: part for slot, part in parts.items() if slot.kind == kind}
        return {key: self.of(part) for key, part in chosen.items() if part is not DELETED}


def like(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns `data` with the class and `requires_grad` of `tensor`, and without its attributes."""
    if isinstance(tensor, torch.nn.Parameter) and type(data) is torch.Tensor:
        data = data.as_subclass(type(tensor))
    return data.requires_grad_(tensor.requires_grad)


def _with(state: Any, attributes: Mapping[str, Any]) -> Any:
    """Returns a state of the same layout, with these values for its attributes."""
    if isinstance(state, tuple):
        return tuple(_with(group, attributes) for group in state)
    return state and {name: attributes[name] for name in state}


def _set_state(value: Any, state: Any) -> None:
    if state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, part in (slots or {}).items():
        object.__setattr__(value, name, part)
