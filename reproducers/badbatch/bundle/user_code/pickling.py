"""Pickles classes and functions by name, lambdas as source, and only the rest as bytecode.

A pickle never names badbatch, so that `torch.load` opens it where badbatch is not installed.
"""

import ast
import contextlib
import dis
import functools
import importlib
import linecache
import marshal
import os
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import torch
from torch.utils.hooks import RemovableHandle

from badbatch.hooks import compiling

GENERATED = "captured_step"  # the module that capture makes of the user's statements
MAIN = ("__main__", "__mp_main__")  # a process that `multiprocessing` spawns has the second


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes plain pickle, unless the object holds a local class, a closure or the like."""

    def has_source(self, name: str) -> bool:
        """Returns whether the reader will have the definition of `__main__.name`."""
        return True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):  # cloudpickle may drop the file's name
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is RemovableHandle:
            # Torch cannot pickle again a handle that it has unpickled, unless its hooks live on.
            alive = tuple(hooks for ref in value.extra_dict_ref if (hooks := ref()) is not None)
            return RemovableHandle, (OrderedDict(),), (value.hooks_dict_ref(), value.id, alive)
        if (name := name_in_main(value)) and self.has_source(name):
            return NotImplemented  # by name, which cloudpickle never does for `__main__`
        if isinstance(value, types.FunctionType) and (original := compiling.original_of(value)):
            module = sys.modules.get(value.__module__)
            if value.__module__ in MAIN or getattr(module, value.__name__, None) is not value:
                options = compiling.options_of(value) or {}
                return functools.partial(torch.compile, **options), (original,)
        if isinstance(value, types.FunctionType) and (source := _lambda_source(value)):
            file = os.path.basename(value.__code__.co_filename)
            code = PickledCall(compile, (source, file, "eval"))
            return eval, (code, _scope_of(value)), {**vars(value), "__source__": source}
        return super().reducer_override(value)


def as_module(pickler: type[Pickler]) -> types.ModuleType:
    """Wraps a pickler as the `pickle_module` that `torch.save` takes."""
    module = types.ModuleType("pickle")
    vars(module).update(vars(pickle), Pickler=pickler)
    return module


def code_named_by_pickle(
    value: Any, has_source: Callable[[str], bool], stream: IO[bytes] | None, limit: int | None
) -> list[Any]:
    """Pickles the value, and returns the classes, functions and modules that it refers to.

    Without a `stream` the pickle is discarded, and raises `OverflowError` beyond `limit` bytes.
    With neither, the values of tensors are skipped.
    """
    found: dict[int, Any] = {}

    class Recording(Pickler):
        def has_source(self, name: str) -> bool:
            return has_source(name)

        def persistent_id(self, each: Any) -> str | None:
            return "storage" if torch.is_storage(each) and not (stream or limit) else None

        def reducer_override(self, each: Any) -> Any:
            is_code = isinstance(each, type | types.FunctionType | types.ModuleType)
            code = each if is_code else type(each)
            found[id(code)] = code
            return super().reducer_override(each)

    Recording(stream or _DiscardingStream(limit or sys.maxsize), protocol=4).dump(value)
    return list(found.values())


def name_in_main(value: Any) -> str | None:
    """Returns the name of the script's global that is, or holds, this class or function."""
    if not isinstance(value, type | types.FunctionType) or value.__module__ not in MAIN:
        return None
    return value.__qualname__.partition(".")[0] if is_found_by_name(value) else None


def is_found_by_name(value: type | types.FunctionType) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def globals_read(code: types.CodeType) -> Iterator[str]:
    """Yields the global names that the code reads, including those of its inner functions."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from globals_read(constant)


@dataclass(frozen=True)
class PickledCall:
    """Unpickles as the result of a call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _DiscardingStream:
    """Discards what is written to it, and raises once that is more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._written = limit, 0

    def write(self, data: bytes) -> None:
        self._written += memoryview(data).nbytes
        if self._written > self._limit:
            raise OverflowError(f"it is larger than {self._limit:,} bytes")


def _lambda_source(function: types.FunctionType) -> str | None:
    """Returns a lambda's source, after enough blank lines to keep its line number.

    Returns None if it has defaults, refers to itself, or shares its line with another lambda.
    """
    code = function.__code__
    if code.co_name != "<lambda>" or function.__defaults__ or function.__kwdefaults__:
        return None
    if any(each is function for each in _scope_of(function).values()):
        return None
    if "__source__" in vars(function):
        return str(vars(function)["__source__"])
    text = "".join(linecache.getlines(code.co_filename))
    with contextlib.suppress(SyntaxError, ValueError, NameError):
        lambdas = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda))
        (node,) = (node for node in lambdas if node.lineno == code.co_firstlineno)
        source = "\n" * (node.lineno - 1) + f"({ast.get_source_segment(text, node)})"
        # The file may have been edited while the training ran.
        if _names_in(eval(source, {}).__code__) == _names_in(code):
            return source
    return None


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *code.co_varnames, *code.co_freevars}


def _scope_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the globals and the closure variables that the function reads."""
    code, known = function.__code__, function.__globals__
    scope = {name: known[name] for name in globals_read(code) if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents
    return scope
