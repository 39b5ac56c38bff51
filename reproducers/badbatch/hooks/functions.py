"""Sends the calls of chosen functions to a handler, as `operators` does for operators."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from badbatch.hooks.operators import Call, Handler

_handlers: list[Handler] = []
_originals: dict[str, Any] = {}  # by "module:name"


@dataclass(frozen=True)
class FunctionCall(Call):
    """A call whose `operator` is a function."""

    names: tuple[str, ...] = ()  # of the positional arguments, where no signature says

    @property
    def name(self) -> str:
        return str(getattr(self.operator, "__qualname__", self.operator.__name__))

    def named(self) -> dict[str, Any]:
        if self.names:
            return {**dict(zip(self.names, self.args, strict=False)), **self.kwargs}
        bound = inspect.signature(self.operator).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments


def original(path: str) -> Any:
    """Returns the function at "module:name", if it has been wrapped."""
    return _originals.get(path)


def wrap(path: str, names: tuple[str, ...]) -> None:
    """Replaces a function for good, in its owner and in each module that has imported it."""
    if path in _originals:
        return
    function = _originals[path] = pkgutil.resolve_name(path)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _handlers:
            return function(*args, **kwargs)
        return _handlers[-1](FunctionCall(function, args, kwargs, names))

    module, _, inner = path.partition(":")
    owner_name, _, name = inner.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_name}")
    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
    for scope in [vars(x) for x in sys.modules.copy().values() if type(x) is types.ModuleType]:
        scope.update({key: wrapper for key, value in scope.items() if value is function})


@contextlib.contextmanager
def intercepting(handler: Callable[[Call], Any]) -> Iterator[None]:
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
