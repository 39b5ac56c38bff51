"""Calls around each size limit, for PyTorch's own CUDA host code and the guard to judge.

In the simulator's dry mode the host code runs with its checks and grids, and no kernel computes
anything, so tensors of many gigabytes cost nothing. Run this file there to get the verdicts:

    python host_limits.py RESULT.json
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import badbatch

SIDE, INT_MAX = 65535, 2**31 - 1
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


@dataclass(frozen=True)
class Probe:
    call: Callable[[int], object]
    size: int
    runs: bool  # what the host code is known to do


def empty(*shape, dtype=torch.float16, grad=False):
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=grad)


def floats(*shape, grad=False):
    return empty(*shape, dtype=torch.float32, grad=grad)


def channels_last(*shape, grad=False):
    return torch.empty_like(empty(*shape), memory_format=torch.channels_last, requires_grad=grad)


def backward(output):
    output.backward(torch.empty_like(output))


def pad(tensor, mode, width=1):
    return F.pad(tensor, (width, width) * (tensor.ndim - 2), mode)


def attend(backend, query, dropout=0.0):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(query, query, query, dropout_p=dropout)


def resize(tensor, *size, mode="nearest"):
    return F.interpolate(tensor, size, mode=mode)


# A call of a given size, and the largest size that runs.
LIMITS = {
    "reflection_pad1d elements": (lambda n: pad(empty(1, 1, n), "reflect", 0), INT_MAX - 1),
    "reflection_pad1d offset": (
        lambda n: pad(empty(2**31).as_strided((1, 1, 2), (1, 1, n)), "reflect"),
        INT_MAX - 1,
    ),
    "reflection_pad2d elements": (lambda n: pad(empty(2, n, 32, 32), "reflect"), 2**20 - 1),
    "reflection_pad3d elements": (lambda n: pad(empty(2, n, 16, 8, 8), "reflect"), 2**20 - 1),
    "replication_pad2d elements": (lambda n: pad(empty(2, n, 32, 32), "replicate"), 2**20 - 1),
    "replication_pad3d backward, input": (
        lambda n: backward(pad(empty(1, n, 64, 64, 64, grad=True), "replicate", -1)),
        2**13 - 1,
    ),
    "replication_pad3d backward, gradient": (
        lambda n: backward(pad(empty(1, n, 62, 62, 62, grad=True), "replicate")),
        2**13 - 1,
    ),
    "flash attention rows": (lambda n: attend(FLASH, empty(n, 1, 4, 8)), SIDE),
    "flash attention heads": (lambda n: attend(FLASH, empty(1, n, 4, 8)), SIDE),
    "efficient attention heads": (lambda n: attend(EFFICIENT, floats(1, n, 4, 8)), SIDE),
    "efficient attention rows with dropout": (
        lambda n: attend(EFFICIENT, floats(n, 1, 4, 8), 0.1),
        SIDE,
    ),
    "efficient attention rows with dropout and gradients": (
        lambda n: attend(EFFICIENT, floats(n, 1, 4, 8, grad=True), 0.1),
        SIDE,
    ),
    "avg_pool1d outputs": (lambda n: F.avg_pool1d(empty(n, 1, 2), 1), INT_MAX // 2),
    "avg_pool2d outputs": (lambda n: F.avg_pool2d(empty(n, 1, 2, 2), 2), INT_MAX),
    "avg_pool3d height": (lambda n: F.avg_pool3d(empty(1, 1, 1, n, 1), 1), SIDE * 8),
    "max_pool3d height": (lambda n: F.max_pool3d(empty(1, 1, 1, n, 1), 1), SIDE * 8),
    "adaptive_avg_pool2d channels-last": (
        lambda n: F.adaptive_avg_pool2d(channels_last(1, 2, n, 2), 2),
        INT_MAX // 4,
    ),
    "fractional_max_pool2d rows": (
        lambda n: F.fractional_max_pool2d(empty(n, 1, 4, 4), 2, 2),
        SIDE,
    ),
    "fractional_max_pool3d channels": (
        lambda n: F.fractional_max_pool3d(empty(1, n, 4, 4, 4), 2, 2),
        SIDE,
    ),
    "nearest1d outputs": (lambda n: resize(empty(1, 1, 2), n), INT_MAX),
    "nearest-exact 1d outputs": (
        lambda n: resize(empty(1, 1, 2), n, mode="nearest-exact"),
        INT_MAX,
    ),
    "nearest2d height at width 1": (lambda n: resize(empty(1, 1, 2, 2), n, 1), SIDE * 512),
    "nearest2d height at width 3": (lambda n: resize(empty(1, 1, 2, 2), n, 3), SIDE * 256),
    "nearest2d height at width 511": (lambda n: resize(empty(1, 1, 2, 2), n, 511), SIDE * 2),
    "nearest2d height at width 512": (lambda n: resize(empty(1, 1, 2, 2), n, 512), SIDE),
    "nearest2d height at width 1024": (lambda n: resize(empty(1, 1, 2, 2), n, 1024), SIDE),
    "nearest2d height, 3 channels last": (
        lambda n: resize(channels_last(1, 3, 2, 2), n, 1024),
        SIDE,
    ),
    "nearest-exact 2d height": (
        lambda n: resize(empty(1, 1, 2, 2), n, 1024, mode="nearest-exact"),
        SIDE,
    ),
    "nearest2d backward, 4 channels last": (
        lambda n: backward(resize(channels_last(n, 4, 2, 2, grad=True), 32, 32)),
        2**19 - 1,
    ),
    "cdist distances": (lambda n: torch.cdist(floats(n, 1), floats(n, 1), p=1), 46340),
    "pdist rows": (lambda n: F.pdist(floats(n, 1)), 65536),
    "pdist backward columns": (lambda n: backward(F.pdist(floats(2, n, grad=True))), SIDE * 512),
    "sort size": (lambda n: empty(n).sort(), INT_MAX),
    "unique elements": (lambda n: empty(n, dtype=torch.int8).unique(), INT_MAX),
}

# A call, and a size that runs although an older release or a similar kernel refuses it.
NO_LIMITS = {
    "reflection_pad1d rows": (lambda n: backward(pad(empty(n, 1, 4, grad=True), "reflect")), 2**16),
    "reflection_pad2d rows": (
        lambda n: backward(pad(empty(n, 1, 4, 4, grad=True), "reflect")),
        2**16,
    ),
    "replication_pad1d rows": (
        lambda n: backward(pad(empty(n, 1, 4, grad=True), "replicate")),
        2**16,
    ),
    "replication_pad2d rows": (
        lambda n: backward(pad(empty(n, 1, 4, 4, grad=True), "replicate")),
        2**16,
    ),
    "replication_pad3d rows": (
        lambda n: backward(pad(empty(n, 1, 4, 4, 4, grad=True), "replicate")),
        2**16,
    ),
    "replication_pad1d elements": (lambda n: pad(empty(2, n, 2**20), "replicate"), 1025),
    "replication_pad3d elements": (lambda n: pad(empty(2, n, 128, 128, 64), "replicate"), 1025),
    "efficient attention rows": (
        lambda n: backward(attend(EFFICIENT, floats(n, 1, 4, 8, grad=True))),
        2**16,
    ),
    "max_pool2d outputs": (lambda n: F.max_pool2d(empty(2, n, 1024, 1024), 1), 1025),
    "max_pool2d channels-last rows": (lambda n: F.max_pool2d(channels_last(n, 2, 4, 4), 2), 2**16),
    "adaptive_avg_pool2d contiguous": (
        lambda n: F.adaptive_avg_pool2d(empty(1, 2, n, 2), 2),
        2**30,
    ),
    "nearest2d height, 4 channels last": (
        lambda n: resize(channels_last(1, 4, 2, 2), n, 1024),
        2**16,
    ),
    "nearest2d channels-last outputs": (
        lambda n: resize(channels_last(2, n, 512, 512), 1024, 1024),
        1025,
    ),
    "nearest2d backward, 3 channels last": (
        lambda n: backward(resize(channels_last(n, 3, 2, 2, grad=True), 32, 32)),
        2**20,
    ),
    "nearest3d outputs": (lambda n: resize(empty(2, n, 2, 2, 2), 128, 128, 64), 1025),
    "bilinear2d channels-last outputs": (
        lambda n: resize(channels_last(2, n, 512, 512), 1024, 1024, mode="bilinear"),
        1025,
    ),
    "bilinear2d backward": (
        lambda n: backward(resize(empty(2, n, 512, 512, grad=True), 1024, 1024, mode="bilinear")),
        1025,
    ),
    "group_norm rows": (lambda n: backward(F.group_norm(empty(n, 2, 4, grad=True), 1)), 2**16),
    "batch_norm rows": (lambda n: F.batch_norm(floats(n, 2, 4), None, None, training=True), 2**21),
    "glu rows": (lambda n: F.glu(empty(n, 4)), 2**16),
}

PROBES = {
    **{f"{name}: at the limit": Probe(call, n, True) for name, (call, n) in LIMITS.items()},
    **{f"{name}: past it": Probe(call, n + 1, False) for name, (call, n) in LIMITS.items()},
    **{f"{name}: no limit": Probe(call, n, True) for name, (call, n) in NO_LIMITS.items()},
}


def error_of(probe):
    """Returns the error that the probe raises, without its traceback, or None."""
    try:
        probe.call(probe.size)
        torch.cuda.synchronize()
    except RuntimeError as error:
        return error.with_traceback(None)
    finally:
        torch.cuda.empty_cache()
    return None


def verdicts(probe):
    """Returns the host code's error, and the text that the guard predicts. None means no fault."""
    refusal = error_of(probe)
    with badbatch.guard(strict=True):
        guarded = error_of(probe)
    return {
        "host": refusal and str(refusal),
        "guard": guarded.cuda_text if isinstance(guarded, badbatch.Violation) else None,
    }


if __name__ == "__main__":
    torch.backends.cudnn.enabled = False  # the simulator has no cuDNN
    Path(sys.argv[1]).write_text(json.dumps({name: verdicts(x) for name, x in PROBES.items()}))
