"""Every use of a private torch interface, so that a new release breaks one file at most."""

import functools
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


def _uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a hook of ours out of the sight of `torch.compile`, which would try to trace it."""
    return function(*args, **kwargs)


def _hide_from_compiler(function: Callable[..., Any]) -> bool:
    """As `torch.compiler.disable`, without importing `torch._dynamo`, which takes a second."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):
        return False
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


_hide_from_compiler(_uncompiled)


class Layer:
    """A dispatch key that torch defines and never sets.

    Only the operators that have a kernel under it reach Python; all others fall through in C++,
    where a dispatch mode would tax every one. It lies above autograd, so it sees composites such
    as `one_hot`, in inference mode too.
    """

    def __init__(self, name: str) -> None:
        key = torch._C._parse_dispatch_key(name)
        assert key is not None
        self._name, self.key, self.keys = name, key, torch._C.DispatchKeySet(key)
        self._kernels = torch.library.Library("aten", "IMPL")  # kernels die with their library
        self._fallback = torch.library.Library("_", "IMPL")
        self._fallback.fallback(torch.library.fallthrough_kernel, name)
        # `torch.cond`, `flex_attention` and the other higher-order operators dispatch in Python,
        # where that fallback does not reach. Each has its own set of keys to skip.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(key)

    def add(self, operator: Operator, kernel: Callable[..., Any]) -> None:
        self._kernels.impl(operator, functools.partial(_uncompiled, kernel), self._name)

    def on(self) -> AbstractContextManager[Any]:
        """Holds for this thread, and for the autograd threads that run its backward passes."""
        return torch._C._IncludeDispatchKeyGuard(self.key)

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
    """A dispatch mode that sends every operator to `observe`, higher-order ones too."""

    supports_higher_order_operators = True
    lets_compile = False  # by default, `torch.compile` runs its function eagerly under a mode

    def observe(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        return self.lets_compile

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's own way to hide a mode from the compiler is slow, and only the fallback."""
        return not _hide_from_compiler(cls.__torch_dispatch__)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (torch.is_inference_mode_enabled() and _is_composite(func, args)):
            return self.observe(func, args, kwargs)
        # Autograd, which takes a composite apart, is off. Run whole from here, `cross_entropy_loss`
        # would hide its `nll_loss_forward` from us and from the guard.
        with self, torch._C._SetExcludeDispatchKeyGuard(_GUARD.key, False):
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _is_composite(operator: Any, args: tuple[Any, ...]) -> bool:
    """Returns whether this call does nothing but call other operators."""
    if not isinstance(operator, Operator) or not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if not has("CompositeImplicitAutograd") or has("CPU") or has("CUDA"):
        return False
    return all(has_values(each) for each in args if isinstance(each, torch.Tensor))


def is_compiler_file(file: str) -> bool:
    """Returns whether the file belongs to `torch.compile` or to the higher-order operators."""
    packages = ("_dynamo", "_functorch", "_higher_order_ops")
    return file.startswith(tuple(os.path.join(torch.__path__[0], name, "") for name in packages))


def is_recording_graph() -> bool:
    """Returns whether a CUDA graph is being captured, during which nothing may wait or copy."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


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
    """Returns whether the tensor is a plain strided one, whose values can be read.

    Those that `torch.compile` and `vmap` make are not, nor is a weight that FSDP has freed.
    """
    return not (
        tensor.is_meta
        or tensor.is_nested
        or tensor.layout is not torch.strided
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        or torch.nn.parameter.is_lazy(tensor)
        or (tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0)
    )


def gpus_in_use() -> list[int]:
    """Returns the GPUs on which this process has a context. Waiting for another would make one."""
    if not torch.cuda.is_initialized():
        return []
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [*filter(has_context, range(torch.cuda.device_count()))]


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


def may_fork(gpu: str = "") -> bool:
    """Returns whether a fork of this process can run backward, and start CUDA if `gpu` is given.

    It tries both in a fork, since torch does not know when another library has started CUDA.
    `gpu` is a value for CUDA_VISIBLE_DEVICES.
    """
    if not hasattr(os, "fork"):
        return False
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        torch.zeros((), requires_grad=True).backward()
        if gpu:
            torch.cuda.init()
        os._exit(0)
    finally:
        os._exit(1)
