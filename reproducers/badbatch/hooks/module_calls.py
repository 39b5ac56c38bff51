"""Wraps the call of every `nn.Module`, by patching the class for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from badbatch.hooks.redirect import replaced

Wrapper = Callable[[Callable[..., Any], nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the original `__call__`, the module and its arguments, and must make the call itself."""


@contextlib.contextmanager
def wrapping(wrapper: Wrapper) -> Iterator[None]:
    """Sends module calls to `wrapper`, except those that `torch.compile` is tracing."""
    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return wrapper(original, module, args, kwargs)

    with replaced(iter([(nn.Module, "__call__", call)])):
        yield
