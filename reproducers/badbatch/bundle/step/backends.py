"""The process-wide flags that decide which kernels run: determinism, TF32, cuDNN and attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.backends import cuda, cudnn


@dataclass(frozen=True)
class Flag:
    values: tuple[Any, ...]  # torch's default first
    read: Callable[[], Any]
    statement: str  # sets it, with `{}` for the value


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses the old way to ask once the new way to set has been used
        return "high" if cuda.matmul.fp32_precision == "tf32" else "highest"


def _cudnn_tf32() -> bool:
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return bool(cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _cudnn(name: str, default: bool) -> Flag:
    statement = f"torch.backends.cudnn.{name} = {{}}"
    return Flag((default, not default), lambda: getattr(cudnn, name), statement)


def _attention(kernel: str) -> Flag:
    statement = f"torch.backends.cuda.enable_{kernel}_sdp({{}})"
    return Flag((True, False), getattr(cuda, f"{kernel}_sdp_enabled"), statement)


FLAGS = {
    "deterministic": Flag(
        (0, 1, 2), torch.get_deterministic_debug_mode, "torch.set_deterministic_debug_mode({})"
    ),
    "matmul_precision": Flag(
        ("highest", "high", "medium"), _matmul_precision, "torch.set_float32_matmul_precision({})"
    ),
    "cudnn_tf32": Flag((True, False), _cudnn_tf32, "torch.backends.cudnn.allow_tf32 = {}"),
    "cudnn_enabled": _cudnn("enabled", True),
    "cudnn_benchmark": _cudnn("benchmark", False),
    "cudnn_deterministic": _cudnn("deterministic", False),
    "flash_sdp": _attention("flash"),
    "mem_efficient_sdp": _attention("mem_efficient"),
    "math_sdp": _attention("math"),
    "cudnn_sdp": _attention("cudnn"),
}


def changed_flags() -> dict[str, Any]:
    """Returns the flags that this process has set to something other than torch's default."""
    now = {name: flag.read() for name, flag in FLAGS.items()}
    return {name: value for name, value in now.items() if value != FLAGS[name].values[0]}


def is_valid(name: object, value: object) -> bool:
    if not (isinstance(name, str) and name in FLAGS):
        return False
    return any(type(value) is type(each) and value == each for each in FLAGS[name].values)
