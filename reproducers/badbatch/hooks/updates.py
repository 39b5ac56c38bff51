"""Reports each backward pass and each update by an optimizer, or keeps updates from happening."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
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

_hidden: dict[Optimizer, list[dict[str, Any]]] = {}  # the groups of each, as they were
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


@contextlib.contextmanager
def before_each(listener: Callable[[Optimizer], None]) -> Iterator[None]:
    """Calls `listener` when an optimizer has its gradients, and has not yet used them.

    It may `withhold` that update.
    """

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            if can_hide and _breaks_the_graph(optimizer):
                torch._dynamo.graph_break()  # so this hook is called for real, and not traced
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

    can_hide = internals.can_hide_from_compiler()
    for each in (hook, _give_back):
        internals.hide_from_compiler(each)
    with register_optimizer_step_pre_hook(hook), register_optimizer_step_post_hook(_give_back):
        yield


def withhold(optimizer: Optimizer, *_: object) -> None:
    """Has an optimizer that is about to step do so with no parameters in its groups."""
    if optimizer not in _hidden:
        _hidden[optimizer] = [dict(group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = []


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """Withholds each update of the block."""
    before = {*_hidden}
    with register_optimizer_step_pre_hook(withhold), register_optimizer_step_post_hook(_give_back):
        try:
            yield
        finally:
            for optimizer in _hidden.keys() - before:
                _give_back(optimizer)


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimizers() -> list[Optimizer]:
    """Returns all that exist. It is slow."""
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]


def leaves_of(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that a backward pass from `roots` gives gradients to."""
    nodes = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextlib.contextmanager
def zero_gradients(leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """Has a backward pass add zeros to these, whatever it computes. Its collectives still run."""

    def zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else torch.zeros_like(gradient)

    with contextlib.ExitStack() as hooks:
        for leaf in {id(x): x for x in leaves if x.requires_grad}.values():
            hooks.enter_context(leaf.register_hook(zeros))
        yield


def _breaks_the_graph(optimizer: Optimizer) -> bool:
    """Returns whether its step has a graph break anyway. Others may be compiled as `fullgraph`."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and "differentiable" in optimizer.defaults


def _give_back(optimizer: Optimizer, *_: object) -> None:
    """Restores whole groups, since some optimizers count their steps there."""
    for group, saved in zip(optimizer.param_groups, _hidden.pop(optimizer, ()), strict=False):
        group.update(saved)
