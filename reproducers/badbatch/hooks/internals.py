"""Answers the questions about torch that have no public interface."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

Operator = torch._ops.OpOverload
_IS_PLAIN: dict[tuple[type, int], bool] = {}  # by a tensor's class and dispatch keys


def can_hide_from_compiler() -> bool:
    return hasattr(torch._C._dynamo.eval_frame, "_FrameExecStrategy")


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keeps `torch.compile` from tracing a hook of ours, where this release allows it.

    `torch.compiler.disable` would import `torch._dynamo`, which takes as long as torch itself.
    """
    if can_hide_from_compiler():
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def compile_only_within_others(function: Callable[..., Any]) -> None:
    """Has `torch.compile` begin no graph at a wrapper of ours, but at the functions that it calls.

    It keeps only a few graphs for one function, and runs all further calls of that eagerly.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if can_hide_from_compiler():
        actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))
    else:
        frames.skip_code(function.__code__)


def is_within_compiled_call() -> bool:
    """Returns whether `torch.compile` would take over each function that is called now."""
    # In older releases `get_eval_frame_callback` loses a reference, and so in time kills Python.
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_eval_frame(compiler := frames.set_eval_frame(None))
    return compiler is not None


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that `torch.compile` traces in no release, nor anything that it calls."""
    if can_hide_from_compiler():
        hide_from_compiler(function)
        return function
    frames: Any = torch._C._dynamo.eval_frame

    def hidden(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(hidden.__code__)
    return hidden


def is_compiler_file(file: str) -> bool:
    """Returns whether the file belongs to `torch.compile` or to the higher-order operators."""
    packages = ("_dynamo", "_functorch", "_higher_order_ops")
    return file.startswith(tuple(os.path.join(torch.__path__[0], name, "") for name in packages))


def is_recording_graph() -> bool:
    """Returns whether a CUDA graph is being captured, during which nothing may wait or copy."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def overloads(name: str) -> list[Operator]:
    """Returns the overloads of an operator, or none if this release or process lacks it.

    "gather" names all of its overloads and those of `gather_`, and "gather.out" only that one.
    Outside `aten`, a name has its namespace: "torchvision::roi_align".
    """
    return _overloads(name) if "." in name else _overloads(name) + _overloads(f"{name}_")


def _overloads(name: str) -> list[Operator]:
    namespace, _, name = name.rpartition("::")
    base, _, only = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    names = packet.overloads() if packet else []
    found = [getattr(packet, each) for each in names if only in ("", each)]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def operator_name(value: Any) -> str | None:
    """Returns "mylib::lookup" for an operator, its overload or its `torch.library.custom_op`."""
    value = getattr(value, "_opoverload", value)
    if isinstance(value, torch._ops.OpOverloadPacket):
        return str(value._qualified_op_name)
    return str(value.name()) if isinstance(value, Operator) else None


def attention_backend(*args: Any, **kwargs: Any) -> SDPBackend:
    """Returns the kernel that `scaled_dot_product_attention` would choose for these arguments."""
    return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))


@functools.cache
def signature(operator: Operator) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Returns the names of the operator's arguments, and their defaults."""
    arguments = operator._schema.arguments
    return tuple(each.name for each in arguments), {x.name: x.default_value for x in arguments}


def writes_in_place(operator: Operator) -> bool:
    """Returns whether the operator writes to its first argument, and returns that."""
    arguments = operator._schema.arguments
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def has_values(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is a plain strided one, whose values can be read.

    Those that `torch.compile` and `vmap` make are not, nor is a weight that FSDP has freed.
    """
    kind = type(tensor), torch._C._dispatch_keys(tensor).raw_repr()
    if (is_plain := _IS_PLAIN.get(kind)) is None:  # it is asked hundreds of times in each step
        is_plain = _IS_PLAIN[kind] = not (
            tensor.is_meta
            or tensor.is_nested
            or tensor.layout is not torch.strided
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
            or torch.nn.parameter.is_lazy(tensor)
        )
    return is_plain and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


def has_entries(sparse: torch.Tensor) -> bool:
    """Returns whether a sparse tensor stores any value. It need not be coalesced."""
    return sparse._values().numel() > 0


def gpus_in_use() -> list[int]:
    """Returns the GPUs on which this process has a context. Waiting for another would make one."""
    if not torch.cuda.is_initialized():
        return []
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [*filter(has_context, range(torch.cuda.device_count()))]


def is_transforming() -> bool:
    """Returns whether `vmap`, `grad` or a JIT trace is running."""
    return bool(torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns what `model.modules()` yields, without the time that it spends on their names."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def buffers_of(module: torch.nn.Module) -> Any:
    """Returns the module's own table of them. That of TorchScript is no dict, and has no `get`."""
    return module._buffers


def version_of(tensor: torch.Tensor) -> int:
    """Returns a counter that grows with each write to the tensor in place."""
    return 0 if tensor.is_inference() else tensor._version


def latest_node() -> int:
    """Returns the number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    """Returns the number of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def running_backward() -> str | None:
    """Returns the forward operator whose backward is running, if any: "sqrt" for SqrtBackward0."""
    node = torch._C._current_autograd_node()
    name = None if node is None else re.sub(r"Backward\d*$", "", node.name())
    return name and re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


LATE_IMPORT = "torch.fx.experimental.symbolic_shapes"  # by attention layers, in half a second


def import_ahead() -> None:
    """Imports now what would otherwise be imported in each trial process."""
    importlib.import_module(LATE_IMPORT)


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
