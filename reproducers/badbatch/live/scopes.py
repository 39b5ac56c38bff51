"""Reads the variables of the script's running functions, and the objects that they can reach."""

import functools
import itertools
import linecache
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from badbatch.batch.nested import map_leaves
from badbatch.hooks.sites import Frames, is_outside_torch, is_users, locals_of
from badbatch.live.host_copies import is_large_on_gpu

MAX_PARTS = 64  # a longer list or dict is no batch, and no output of a model


@dataclass(frozen=True, eq=False)
class Scope:
    """The variables of one frame, and the line that it had reached."""

    code: CodeType
    line: int
    values: Mapping[str, Any]

    @classmethod
    def of(cls, frame: FrameType, line: int) -> "Scope":
        return cls(frame.f_code, line, {**frame.f_globals, **locals_of(frame)})

    def source(self) -> str:
        return "".join(linecache.getlines(self.code.co_filename, dict(self.values)))

    def for_later(self) -> Callable[[], "Scope"]:
        """Returns a function that gives this scope back, and holds none of a step's memory.

        Activations are left out. So is a large GPU tensor that the script has freed by then.
        """
        kept, lent = {}, {}
        for name, value in self.values.items():
            if not isinstance(value, (torch.Tensor, dict, list, tuple)):
                kept[name] = value
                continue
            parts = parts_of(value)
            tensors = [part for part in parts if isinstance(part, torch.Tensor)]
            if not all(each.is_leaf for each in tensors):
                continue
            if not any(map(is_large_on_gpu, tensors)):
                kept[name] = value
            elif type(value) in (torch.Tensor, dict, list, tuple):
                lent[name] = map_leaves(lambda x: _Lent(x) if is_large_on_gpu(x) else x, value, 1)
            elif not isinstance(value, tuple):
                lent[name] = _Lent(value)
        return functools.partial(_with_lent, Scope(self.code, self.line, kept), lent)


class _Lent(weakref.ref[Any]):
    """A weak reference of ours, as opposed to one of the script's."""


def _with_lent(scope: Scope, lent: Mapping[str, Any]) -> Scope:
    values = dict(scope.values)
    for name, value in lent.items():
        if all(x() is not None for x in parts_of(value) if isinstance(x, _Lent)):
            values[name] = map_leaves(lambda x: x() if isinstance(x, _Lent) else x, value, 1)
    return Scope(scope.code, scope.line, values)


def users_scopes(frames: Frames) -> list[Scope]:
    return [Scope.of(frame, line) for frame, line in frames if is_users(frame.f_code.co_filename)]


def library_scopes(frames: Frames) -> list[Scope]:
    """Returns the scope of the innermost frame outside torch, if that is a library's."""
    outer = ((x, line) for x, line in frames if is_outside_torch(x.f_code.co_filename))
    innermost = itertools.islice(outer, 1)
    return [Scope.of(x, line) for x, line in innermost if not is_users(x.f_code.co_filename)]


def raised_through(error: BaseException) -> list[tuple[FrameType, int]]:
    """Returns the frames of an error's traceback, the innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def comes_from_tensors(error: BaseException) -> bool:
    """Returns whether the error is of a kind that operators, metrics and distributions raise."""
    return isinstance(
        error, RuntimeError | IndexError | ValueError | AssertionError | ArithmeticError
    )


def at_hand(frames: Iterable[FrameType], is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Returns the wanted objects among the frames' variables, and among their attributes."""
    return list({id(x): x for _, x in _reached(frames) if is_wanted(x)}.values())


def name_of(value: Any, frames: Iterable[FrameType]) -> str | None:
    """Returns the shortest expression by which the script reaches the value."""
    paths = (path for path, each in _reached(frames) if each is value)
    return min((text.format(*parts) for text, *parts in paths), key=len, default=None)


def _reached(frames: Iterable[FrameType]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each value with a format for its expression, and what goes into that."""
    for frame in frames:
        own = frame.f_globals if is_users(frame.f_code.co_filename) else {}
        for name, value in (*locals_of(frame).items(), *own.items()):
            yield ("{}", name), value
            if isinstance(value, dict) and len(value) <= MAX_PARTS:
                yield from ((("{}[{!r}]", name, key), x) for key, x in value.items())
            elif not isinstance(value, type | ModuleType):
                yield from ((("{}.{}", name, key), x) for key, x in attributes_of(value).items())


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns what an object stores, without running any of its properties."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def parts_of(value: Any) -> Iterable[Any]:
    """Returns the items of a container that could be a batch or an output, or else the value."""
    if isinstance(value, Mapping | list | tuple) and len(value) <= MAX_PARTS:
        return value.values() if isinstance(value, Mapping) else value
    return (value,)
