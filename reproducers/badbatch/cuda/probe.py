"""The process in which `gpus` starts CUDA. It creates no context on a GPU that it was not given."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

from badbatch.processes.channel import Channel


def main() -> None:
    """Takes the index of a GPU to run a kernel on. Without one, it lists them all."""
    parent, answer = Channel.to_parent(), dict[str, Any]()
    try:
        import torch

        if sys.argv[1:]:
            torch.cuda.set_device(int(sys.argv[1]))
            torch.ones(2, device="cuda").sum().item()
        else:
            answer.update(_driver(torch.version.cuda or ""), visible=torch.cuda.device_count())
            torch.cuda.init()
            found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            answer["gpus"] = [[x.name, x.total_memory, f"{x.major}.{x.minor}"] for x in found]
    except Exception as error:
        answer["error"] = str(error).strip() or type(error).__name__
    parent.send(answer)


def _driver(cuda: str) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError, AttributeError):
        nvml, release = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
        if not nvml.nvmlInit_v2() and not nvml.nvmlSystemGetDriverVersion(release, 80):
            yield "driver", release.value.decode()
    with contextlib.suppress(OSError, AttributeError):
        runtime, newest = ctypes.CDLL(f"libcudart.so.{cuda[:2]}"), ctypes.c_int()
        if not runtime.cudaDriverGetVersion(ctypes.byref(newest)) and newest.value:
            yield "driver_cuda", f"{newest.value // 1000}.{newest.value % 1000 // 10}"
