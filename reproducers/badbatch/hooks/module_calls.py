"""Wraps the call of every `nn.Module`, by patching the class for the length of a block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from badbatch.hooks.internals import compile_only_within_others, is_within_compiled_call
from badbatch.processes.patching import wrapped

Handler = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
"""Gets the module, its arguments, and a function that makes the call."""


def wrapping(handler: Handler, is_deaf: Callable[[], bool]) -> AbstractContextManager[None]:
    """Sends module calls to `handler`, unless they are within `torch.compile` or it `is_deaf`."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Most calls end at `is_deaf`, which Dynamo cannot trace.
            if is_dynamo_compiling() or is_deaf() or is_compiling() or is_within_compiled_call():
                return original(module, *args, **kwargs)
            return handler(module, args, kwargs, partial(original, module, *args, **kwargs))

        for each in (call, is_within_compiled_call):
            compile_only_within_others(each)
        return call

    return wrapped(nn.Module, "__call__", wrapper)
