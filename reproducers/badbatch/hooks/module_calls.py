"""Wraps the call of every `nn.Module`, by patching the class for the length of a block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from badbatch.processes.patching import wrapped

Wrapper = Callable[[Callable[..., Any], nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the original `__call__`, the module and its arguments, and must make the call itself."""


def wrapping(wrapper: Wrapper) -> AbstractContextManager[None]:
    """Sends module calls to `wrapper`, except those that `torch.compile` is tracing."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            return wrapper(original, module, args, kwargs)

        return call

    return wrapped(nn.Module, "__call__", around)
