"""Fills two gaps of Triton's interpreter: arithmetic on bfloat16, and the functions of libdevice.

Without them a healthy kernel would raise, or give numbers on which a later layer fails.
"""

import functools
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

_COMPUTES = re.compile(r"create_(f(add|sub|mul|div|rem|cmp\w+|abs|ma)|dot|m(ax|in)\w+f)")
_IN_TORCH = {"rint": "round", "llrint": "round", "dividef": "div"}


def with_bfloat16(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Has an arithmetic method of the builder compute bfloat16 in float32.

    The interpreter holds bfloat16 as 16-bit integers, and would compute on those.
    """

    def in_float32(*args: Any) -> Any:
        if not any(map(_is_bfloat16, args)):
            return method(*args)
        result = method(*(_widened(each) if _is_bfloat16(each) else each for each in args))
        if name == "create_dot" or result.data.dtype != np.float32:
            return result
        return bfloat16(result.data)

    return in_float32 if _COMPUTES.fullmatch(name) else method


def bfloat16(values: Any) -> Any:
    bits = np.atleast_1d(np.asarray(values, np.float32)).view(np.uint32)
    return TensorHandle((bits >> 16).astype(np.uint16), tl.bfloat16)


@functools.cache
def library_calls(function: Any) -> list[tuple[Any, str, Any]]:
    """Returns stand-ins for the functions of libdevice that a kernel names."""
    names, scope = function.__code__.co_names, function.__globals__
    holder = type("Globals", (), {})()
    holder.__dict__ = scope
    modules = [x for x in map(scope.get, names) if isinstance(x, types.ModuleType)]
    if "libdevice" in names:
        modules.append(libdevice)
    named = (
        (x, name, vars(x).get(name)) for x in dict.fromkeys([holder, *modules]) for name in names
    )
    return [
        (owner, name, functools.partial(_by_torch, value.__name__))
        for owner, name, value in named
        if callable(value) and str(getattr(value, "__module__", "")).endswith(".libdevice")
    ]


def _by_torch(name: str, *args: Any) -> Any:
    name = name.removeprefix("fast_")
    name = _IN_TORCH.get(name, name if hasattr(torch, name) else name.removesuffix("f"))
    first = next(each for each in args if isinstance(each, tl.tensor))
    values = (torch.tensor(x.handle.data) if isinstance(x, tl.tensor) else x for x in args)
    result = getattr(torch, name)(*values).numpy()
    dtype = tl.int1 if result.dtype == bool else first.dtype
    kind = tl.block_type(dtype, list(result.shape)) if first.type.is_block() else dtype
    return tl.tensor(TensorHandle(result, dtype), kind)


def _is_bfloat16(value: Any) -> bool:
    return type(value) is TensorHandle and value.dtype == tl.bfloat16


def _widened(handle: Any) -> Any:
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
