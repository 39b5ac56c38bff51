"""Reports each backward pass and each update by an optimizer, or keeps updates from happening."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from badbatch.batch.nested import tensors_in
from badbatch.hooks import internals
from badbatch.processes.patching import wrapped

BACKWARD_CODE = torch.autograd.backward.__code__  # torch's own, whatever wraps it later

_IS_IN_BACKWARD = ContextVar("is_in_backward", default=False)

Handler = Callable[[list[torch.Tensor], Callable[[], None]], None]
"""Gets the tensors that backward starts from, and a function that runs it."""


def wrapping_backward(handler: Handler) -> contextlib.AbstractContextManager[None]:
    """Sends the calls of `backward` to `handler`, except those within another."""

    def wrapper(original: Callable[..., None]) -> Callable[..., None]:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if _IS_IN_BACKWARD.get():
                return original(tensors, *args, **kwargs)
            token = _IS_IN_BACKWARD.set(True)
            try:
                return handler([*tensors_in(tensors)], lambda: original(tensors, *args, **kwargs))
            finally:
                _IS_IN_BACKWARD.reset(token)

        internals.hide_from_compiler(backward)
        return backward

    return wrapped(torch.autograd, "backward", wrapper)


def before_each(listener: Callable[[Optimizer], None]) -> contextlib.AbstractContextManager[Any]:
    """Calls `listener` when an optimizer has its gradients, and has not yet used them."""

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
        if closure is None:
            return listener(optimizer)

        def then_listen() -> Any:  # Lightning runs forward and backward in the closure
            loss = closure()
            listener(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": then_listen}
        return (args[0], then_listen, *args[2:]), kwargs

    return register_optimizer_step_pre_hook(hook)


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """Lets each optimizer step, with no parameters in its groups."""
    hidden: list[tuple[dict[str, Any], Any]] = []

    def hide(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            hidden.append((group, group["params"]))
            group["params"] = []

    def restore(*_: object) -> None:
        while hidden:
            group, group["params"] = hidden.pop()

    with register_optimizer_step_pre_hook(hide), register_optimizer_step_post_hook(restore):
        try:
            yield
        finally:
            restore()
