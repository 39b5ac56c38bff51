"""Every use of a private torch interface, so that a new release breaks one file at most."""

import importlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

Operator = torch._ops.OpOverload
BUFFERS = "_buffers"  # where a module keeps them


class Layer:
    """A dispatch key that torch defines and never sets.

    Only the operators that have a kernel under it reach Python; all others fall through in C++,
    where a dispatch mode would tax every one. It lies above autograd, so it sees composites such
    as `one_hot`, in inference mode too.
    """

    def __init__(self, name: str) -> None:
        key = torch._C._parse_dispatch_key(name)
        assert key is not None
        self._name, self._key, self.keys = name, key, torch._C.DispatchKeySet(key)
        self._kernels = torch.library.Library("aten", "IMPL")  # kernels die with their library
        self._fallback = torch.library.Library("_", "IMPL")
        self._fallback.fallback(torch.library.fallthrough_kernel, name)

    def add(self, operator: Operator, kernel: Callable[..., Any]) -> None:
        self._kernels.impl(operator, kernel, self._name)

    def on(self) -> AbstractContextManager[Any]:
        """Holds for this thread, and for the autograd threads that run its backward passes."""
        return torch._C._IncludeDispatchKeyGuard(self._key)

    def off(self) -> AbstractContextManager[Any]:
        return torch._C._ExcludeDispatchKeyGuard(self.keys)


# Torch calls them in this order, so capture knows of a call by the time that the guard refuses it.
CAPTURE, _GUARD = Layer("TESTING_ONLY_GenericMode"), Layer("TESTING_ONLY_GenericWrapper")
_BOTH = CAPTURE.keys | _GUARD.keys


def intercept(operator: Operator, kernel: Callable[..., Any]) -> None:
    """Sends calls of `operator` to the guard's `kernel`, in threads that are `intercepting`."""
    _GUARD.add(operator, kernel)


def intercepting() -> AbstractContextManager[Any]:
    return _GUARD.on()


def not_intercepting() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_BOTH)


def unobserved() -> AbstractContextManager[Any]:
    """Hides our own tensor operations from every `Observer`."""
    return torch._C._DisableTorchDispatch()


def untransformed() -> AbstractContextManager[Any]:
    """Keeps `vmap` and `grad` from wrapping the results of our own tensor operations."""
    return torch._C._DisableFuncTorch()


class Observer(TorchDispatchMode):
    """A dispatch mode that does not import `torch._dynamo`, which takes as long as torch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def overloads(name: str) -> list[Operator]:
    """All that "gather" names, or the one that "gather.out" does; none if this torch lacks it."""
    base, _, only = name.partition(".")
    packet = getattr(torch.ops.aten, base, None)
    names = packet.overloads() if packet else []
    found = [getattr(packet, each) for each in names if only in ("", each)]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def attention_backend(*args: Any, **kwargs: Any) -> SDPBackend:
    """The kernel that `scaled_dot_product_attention` would choose for these arguments."""
    return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))


def schema(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def has_values(tensor: torch.Tensor) -> bool:
    """False for the stand-ins of `torch.compile` and `vmap`, and for layouts without strides."""
    return not (
        tensor.is_meta
        or tensor.is_nested
        or tensor.layout is not torch.strided
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )


def is_transforming() -> bool:
    """True under `vmap`, `grad` and tracing, whose calls are no steps of their own."""
    return bool(torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """As `model.modules()`, which spends most of its time on their names."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def latest_node() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    """The number of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def import_ahead() -> None:
    """What attention layers import at their first call, in each process, for half a second."""
    importlib.import_module("torch.fx.experimental.symbolic_shapes")


def may_fork(for_cuda: bool) -> bool:
    """False once this process has touched CUDA or run backward: a fork of it could do neither.

    With a CUDA build and no driver, merely counting the devices touches it, which a CPU ignores.
    """
    if not hasattr(os, "fork"):
        return False
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        torch.zeros((), requires_grad=True).backward()
        os._exit(int(for_cuda and torch.cuda._is_in_bad_fork()))
    finally:
        os._exit(1)
