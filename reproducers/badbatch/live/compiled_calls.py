"""Describes the call of a compiled function, inside which no call of a module can be seen."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class CompiledCall:
    function: Callable[..., Any]  # as its module names it, so that it can be pickled
    compiled: Callable[..., Any]
    arguments: tuple[str, ...]  # their source, in terms of `model` and `inputs`
    model_global: str | None  # the script's variable by which the function reaches the model


Described = tuple[CompiledCall, nn.Module, dict[str, Any]]  # with its model and other arguments

Describe = Callable[[], Described | None]

Handler = Callable[[Describe, Callable[[], Any]], Any]
"""Gets a way to describe the call, and a way to make it."""


def wrapped(original: Any, compiled: Any, handler: Handler) -> Any:
    """Wraps a compiled function, outside the code that the compiler sees. A module needs none."""
    if not inspect.isfunction(getattr(original, "__func__", original)):
        return compiled

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compiled(*args, **kwargs)
        described = functools.partial(_described, original, call, args, kwargs)
        return handler(described, lambda: compiled(*args, **kwargs))

    return call


def _described(
    original: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Described | None:
    """Returns None for a function that reaches no model, such as a fused loss."""
    function = getattr(original, "__func__", original)
    args = (original.__self__, *args) if inspect.ismethod(original) else args
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    if len(args) > len(names):
        return None
    given = dict(zip(names, args, strict=False)) | kwargs
    found = [(None, x) for x in given.values() if isinstance(x, nn.Module)] or _outer(function)
    if not (first := next(iter(found), None)):
        return None
    inputs = {name: value for name, value in given.items() if value is not first[1]}
    values = {name: f"inputs[{name!r}]" if name in inputs else "model" for name in given}
    arguments = [x if name in names[: len(args)] else f"{name}={x}" for name, x in values.items()]
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__}") is compiled:
            function = compiled
    return CompiledCall(function, compiled, tuple(arguments), first[0]), first[1], inputs


def _outer(function: Any) -> Iterator[tuple[str | None, nn.Module]]:
    """Yields the modules that the function reads from outside."""
    outer = inspect.getclosurevars(function)
    yield from ((None, x) for x in outer.nonlocals.values() if isinstance(x, nn.Module))
    for name, value in outer.globals.items():
        if isinstance(value, nn.Module):
            yield name if function.__module__ == "__main__" else None, value
