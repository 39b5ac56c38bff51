"""Finds the places in an object graph that may hold the user's data, and proposes edits to them.

Each value is first removed. If the step needs it, it is blanked: zeros of the same shape, or text
of the same length. If the step needs its contents too, its parts are treated in the same way, and a
value that has no parts is listed as kept.
"""

import functools
import re
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from badbatch.bundle.graph_copy import DELETED, GraphCopy, like
from badbatch.bundle.layer_settings import is_library_setting
from badbatch.bundle.object_graph import (
    CONSTANTS,
    NUMBERS,
    SEQUENCES,
    ObjectGraph,
    Parts,
    Slot,
    is_number_list,
)
from badbatch.bundle.storages import hides_values

FEW_PARTS = 8  # a container with more is blanked whole first, and its parts are not told apart

_VALUES = (str, bytes, *NUMBERS)
_ARRAYS = (torch.Tensor, np.ndarray)
_CODE = (
    *(type, types.FunctionType, types.MethodType, types.CellType, functools.partial),
    *(property, staticmethod, classmethod),
)
_REGISTRIES = {name for name, part in vars(torch.nn.Module()).items() if isinstance(part, dict)}

Action = Literal["delete", "remove", "blank"]  # delete the entry, set it to None, or zero it


@dataclass(frozen=True, eq=False)
class Place:
    """A part of an object, and how to name it to the user."""

    owner: Any
    slot: Slot
    value: Any
    path: str  # model.cache['ids']
    prefix: str = ""  # "the script's global "

    @property
    def label(self) -> str:
        text = f"{self.prefix}`{self.path}`"
        return f"the rest of the storage of {text}" if self.slot.kind == "storage" else text


@dataclass(frozen=True, eq=False)
class Edit:
    """One action on all places that hold one value. Once one of them keeps it, it has left."""

    action: Action
    places: tuple[Place, ...]


Proposal = tuple[Action, Place]


class DataPlaces:
    """Proposes edits, and lists in `kept` what has to stay."""

    def __init__(self, graph: ObjectGraph, staying: Collection[int], is_batch: bool) -> None:
        """`staying` holds the ids of objects that are never edited, though their parts may be.

        A batch keeps its structure: no entry is deleted, and what can be blanked is not removed.
        """
        self.kept: list[str] = []
        self._graph, self._staying, self._is_batch = graph, staying, is_batch
        self._opened: set[int] = set()
        self._storages: dict[int, list[torch.Tensor]] = defaultdict(list)
        for each in map(graph.objects.get, staying):
            if isinstance(each, torch.Tensor) and Slot("storage") in graph.parts(each):
                self._storages[each.untyped_storage().data_ptr()].append(each)

    def edits(self, proposals: Iterable[Proposal]) -> list[Edit]:
        """Groups the proposals by value, and leaves out those for a value that stays elsewhere."""
        groups: dict[tuple[Action, object], list[Place]] = defaultdict(list)
        for action, place in list(proposals):
            if action == "delete":
                groups[action, place].append(place)
            elif isinstance(place.value, _VALUES):
                groups[action, (type(place.value), place.value)].append(place)
            elif id(place.value) not in self._opened:
                groups[action, id(place.value)].append(place)
        return [Edit(action, tuple(places)) for (action, _), places in groups.items()]

    def instead_of(self, edit: Edit) -> list[Edit]:
        """Returns the smaller edits to try, given that the failure does not survive this one."""
        place = edit.places[0]
        if place.slot.kind == "storage":
            self.kept.append(place.label)
        elif edit.action == "delete":
            self.kept.append(f"keys of {replace(place, path=_parent_path(place)).label}")
            return self.edits(self.at(place))
        elif edit.action == "remove" and self._is_worth_blanking(place.value):
            return [replace(edit, action="blank")]
        else:
            return self.edits(self.inside(place))
        return []

    def at(self, place: Place) -> Iterator[Proposal]:
        """Yields the first edit for a place, or those for its parts if it must stay itself."""
        if not self._may_go(place.value):
            yield from self.inside(place)
        elif self._is_batch and isinstance(place.value, (*_VALUES, *_ARRAYS, list, tuple)):
            yield "blank", place
        else:
            yield "remove", place

    def inside(self, place: Place) -> Iterator[Proposal]:
        """Yields the first edits for the parts of a value that stays."""
        owner = place.value
        if id(owner) in self._opened:
            return
        self._opened.add(id(owner))
        if self._is_leaf(owner):
            self.keep(place)
        for part in self.parts_of(place):
            kind, key = part.slot
            if kind == "storage":
                sharing = self._storages[owner.untyped_storage().data_ptr()]
                if id(owner) not in self._staying or hides_values(sharing):
                    yield "delete", part
            elif kind == "code" and self._is_leaf(part.value) and self._may_go(part.value):
                yield "blank", part  # such as a partial's arguments, if they are all numbers
            elif kind == "code":
                yield from self.inside(part)
            elif kind == "state" and self._may_go(part.value):
                self.kept.append(place.label)
            elif kind in ("state", "key"):
                yield from self.inside(part)
            elif kind == "entry" and not self._is_batch and id(part.value) not in self._staying:
                yield "delete", part
            elif kind != "attribute":
                yield from self.at(part)
            elif isinstance(owner, torch.nn.Module) and key in _REGISTRIES:
                yield from self.in_registry(part, place.path, holds_buffers=key == "_buffers")
            elif not _is_bookkeeping(owner, key) and not is_library_setting(owner, key, part.value):
                yield from self.at(part)

    def in_registry(self, registry: Place, module: str, holds_buffers: bool) -> Iterator[Proposal]:
        """Yields the edits for a module's dict of submodules, parameters, buffers or hooks.

        All entries stay, since they make up the model. A buffer may lose its values.
        """
        for part in self.parts_of(registry):
            if part.slot.kind != "entry":
                if not _is_bookkeeping(registry.value, part.slot.key):
                    yield from self.at(part)
                continue
            if isinstance(part.slot.key, str):
                part = replace(part, path=f"{module}.{part.slot.key}")
            if holds_buffers and self._may_go(part.value):
                yield "blank", part
            else:
                yield from self.inside(part)

    def leave_closed(self, value: Any) -> None:
        """Proposes no edit inside a value that the caller has redacted in another way."""
        self._opened.add(id(value))

    def keep(self, place: Place) -> None:
        """Lists the value as kept, unless it cannot hold data."""
        if self._may_go(place.value):
            self.kept.append(place.label)

    def parts_of(self, place: Place) -> Iterator[Place]:
        owner, parts = place.value, self._graph.parts(place.value)
        for slot, value in parts.items():
            path = place.path + _path_step(owner, slot, len(parts))
            yield Place(owner, slot, value, path, place.prefix)

    def applied(self, edits: Iterable[Edit]) -> tuple[Any, dict[int, int]]:
        """Returns the edited graph, and for each new tensor the id of the one that it replaces."""
        changes: dict[int, Parts] = defaultdict(dict)
        originals: dict[int, int] = {}
        for edit in edits:
            new = DELETED if edit.action == "delete" else None
            if edit.action == "blank":
                new = _blank(edit.places[0].value, originals)
            for place in edit.places:
                changes[id(place.owner)][place.slot] = new
        copy = GraphCopy(self._graph, changes)
        root = copy.of(self._graph.root)
        return root, originals | {id(new): old for old, new in copy.copies.items()}

    def _is_leaf(self, value: Any) -> bool:
        """Returns whether the value holds data itself, and not only in its parts."""
        return torch.is_tensor(value) or not self._graph.parts(value)

    def _may_go(self, value: Any) -> bool:
        """Returns False for code, weights, constants and empty values, and for lists of those."""
        if id(value) in self._staying or isinstance(value, (*CONSTANTS, *_CODE)):
            return False
        if type(value) in SEQUENCES:
            return any(type(item) in SEQUENCES or self._may_go(item) for item in value)
        if isinstance(value, _VALUES) or type(value) is dict:
            return bool(value)
        return not self._graph.is_named(value)

    def _is_worth_blanking(self, value: Any) -> bool:
        if isinstance(value, (*_VALUES, *_ARRAYS)) or is_number_list(value):
            return True
        return type(value) in (list, tuple, dict) and len(value) > FEW_PARTS


def _blank(value: Any, originals: dict[int, int]) -> Any:
    """Returns a value of the same shape that holds none of its data. Other objects become None."""
    if isinstance(value, torch.Tensor):
        zeros = like(value, torch.zeros_like(value))
        originals[id(zeros)] = id(value)
        return zeros
    if isinstance(value, np.ndarray):
        return np.zeros(value.shape, value.dtype)
    if isinstance(value, str):
        return re.sub(r"\S", "x", value)  # the same number of characters and of words
    if isinstance(value, bytes):
        return bytes(len(value))
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, NUMBERS):
        return type(value)()
    if type(value) in SEQUENCES:
        return type(value)(_blank(item, originals) for item in value)
    if type(value) is dict:
        return {number: _blank(part, originals) for number, part in enumerate(value.values())}
    return None


def _is_bookkeeping(owner: Any, name: str) -> bool:
    """Returns True for a lambda's source, and for the layer versions that a `state_dict` has."""
    if isinstance(owner, types.FunctionType):
        return name == "__source__"
    return isinstance(owner, Mapping) and name == "_metadata"


def _path_step(owner: Any, slot: Slot, count: int) -> str:
    """Returns what to add to the path of `owner` to name one of its `count` parts."""
    if slot.kind in ("item", "entry", "key"):
        is_told_apart = count <= FEW_PARTS and isinstance(slot.key, str | int)
        return f"[{slot.key!r}]" if is_told_apart else "[*]"
    if slot.kind == "global":
        return f".__globals__[{slot.key!r}]"
    if slot.kind == "code" and isinstance(owner, types.FunctionType):
        return f".<locals>.{slot.key}"
    return f".{slot.key}" if slot.key and isinstance(slot.key, str) else ""


def _parent_path(entry: Place) -> str:
    return entry.path.removesuffix(f"[{entry.slot.key!r}]" if entry.path[-2] != "*" else "[*]")
