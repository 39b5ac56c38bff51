"""Finds the secrets among the objects that a pickle would hold, and masks them in a copy.

A string is a secret by the name of its place: an attribute, a key, an argument or a closure's
variable. Once known, it is masked in every other string too.
"""

import contextlib
import dis
import functools
import inspect
import types
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from badbatch.bundle.graph_copy import BYTECODE, DELETED, GraphCopy
from badbatch.bundle.object_graph import ObjectGraph, Parts, Slot
from badbatch.secrets.literals import masked_string
from badbatch.secrets.patterns import (
    MASK,
    is_secret,
    is_secret_name,
    masked_bytes,
    masked_secret,
    secret_arguments,
)

# Where a cell, a node of OmegaConf, pydantic's `SecretStr` and the like keep their one value.
_WRAPPED = ("", "_val", "value", "_value", "_secret_value")

Place = tuple[Any, Slot]  # an object, and one of its parts


def secrets_in_objects(root: Any, in_batch: bool = False) -> set[str]:
    """Returns the values under `root` that are secrets by their names."""
    graph = ObjectGraph(root)
    found = {_text_of(graph.parts(x)[slot]) for x, slot in _secret_places(graph, in_batch)}
    return found.union(*(_secrets_in_code(x.__code__) for x in _functions_by_value(graph)))


def masked_objects(root: Any, known: Collection[str], in_batch: bool = False) -> Any:
    """Returns `root` with stars over its secrets. It shares all objects that hold none."""
    graph = ObjectGraph(root)
    changes: dict[int, Parts] = defaultdict(dict)
    for holder in graph.objects.values():
        for slot, part in graph.parts(holder).items():
            if (new := _masked_constant(part, known)) is not part:
                changes[id(holder)][slot] = new
            if slot.kind == "entry" and (key := _masked_constant(slot.key, known)) is not slot.key:
                changes[id(holder)] |= {slot: DELETED, Slot("entry", key): new}
    for holder, slot in _secret_places(graph, in_batch):
        part = graph.parts(holder)[slot]
        stars = masked_secret(part) if isinstance(part, str) else MASK.encode() * len(part)
        changes[id(holder)][slot] = stars
    for function in _functions_by_value(graph):
        if (code := _masked_constant(function.__code__, known)) is not function.__code__:
            changes[id(function)][BYTECODE] = code
    return GraphCopy(graph, changes).of(root)


def _masked_constant(value: Any, known: Collection[str]) -> Any:
    """Returns text, bytes or bytecode with its secrets masked, or else the very same object."""
    new: Any
    if type(value) is str:
        new = masked_string(value, known)
    elif type(value) is bytes:
        new = masked_bytes(value, known)
    elif isinstance(value, types.CodeType):
        named = _secrets_in_code(value)
        constants = (
            masked_secret(x) if type(x) is str and x in named else _masked_constant(x, known)
            for x in value.co_consts
        )
        new = value.replace(co_consts=tuple(constants))
    else:
        return value
    return value if new == value else new


def _secret_places(graph: ObjectGraph, in_batch: bool) -> Iterator[Place]:
    for holder in graph.objects.values():
        for name, place in _named_places(graph, holder):
            if is_secret_name(name, in_batch):
                texts = _texts_at(graph, place, set())
                yield from (at for at, text in texts if is_secret(name, text))
        if type(holder) is list and all(type(word) is str for word in holder):
            alone = (
                at for at, (prefix, _) in secret_arguments(holder).items() if at and not prefix
            )
            yield from ((holder, Slot("item", at)) for at in alone if holder[at - 1][:1] == "-")


def _named_places(graph: ObjectGraph, holder: Any) -> Iterator[tuple[str, Place]]:
    parts = graph.parts(holder)
    yield from ((slot.key, (holder, slot)) for slot in parts if isinstance(slot.key, str))
    yield from _state_by_position(graph, holder)
    names: list[str] = []
    if isinstance(holder, types.FunctionType) and parts and (values := holder.__defaults__):
        code = holder.__code__
        names = [*code.co_varnames[: code.co_argcount][-len(values) :]]
    elif type(holder) is functools.partial and (values := holder.args):
        with contextlib.suppress(ValueError, TypeError):  # a builtin may have no signature
            names = [*inspect.signature(holder.func).parameters][: len(values)]
    yield from ((name, (values, Slot("item", at))) for at, name in enumerate(names))


def _state_by_position(graph: ObjectGraph, holder: Any) -> Iterator[tuple[str, Place]]:
    """Names the parts of a state that is a list, as a frozen dataclass with slots writes it."""
    places = [(holder, slot) for slot in graph.parts(holder) if slot.kind == "state"]
    if not places:
        return
    state = graph.parts(holder).get(Slot("state"))
    places += ((state, slot) for slot in graph.parts(state) if slot.kind == "item")
    declared = (x for kind in type(holder).__mro__ for x in vars(kind).get("__slots__", ()))
    for name in filter(is_secret_name, (*getattr(holder, "__dict__", ()), *declared)):
        value = getattr(holder, name, None)
        yield from ((name, (x, slot)) for x, slot in places if graph.parts(x)[slot] is value)


def _texts_at(graph: ObjectGraph, place: Place, seen: set[int]) -> Iterator[tuple[Place, str]]:
    """Yields the text at a place, or else those in the list or the wrapper that is there."""
    holder, slot = place
    part: Any = graph.parts(holder).get(slot)
    if type(part) in (str, bytes):
        yield place, _text_of(part)
    elif id(part) not in seen:
        seen.add(id(part))
        for inner in graph.parts(part):
            if inner.kind == "item" or inner.key in _WRAPPED:
                yield from _texts_at(graph, (part, inner), seen)


def _functions_by_value(graph: ObjectGraph) -> Iterator[types.FunctionType]:
    functions = (x for x in graph.objects.values() if isinstance(x, types.FunctionType))
    return (each for each in functions if not graph.is_named(each))


def _secrets_in_code(code: types.CodeType) -> set[str]:
    """Returns the constants that bytecode assigns to a secret's name."""
    found: set[str] = set()
    constant: Any = None
    for each in dis.get_instructions(code):
        if each.opname.startswith("STORE_") and type(constant) is str:
            found |= {constant} if is_secret(str(each.argval), constant) else set()
        if not each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):  # as of `self` in between
            constant = each.argval if each.opname == "LOAD_CONST" else None
    return found


def _text_of(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")
