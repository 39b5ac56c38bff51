"""Lets a test play a custom kernel on the simulated GPU. It imports only where that is installed.

values = simulated_gpu.launch(x)
if (values >= 256).any():
    simulated_gpu.assert_fails(x.device, "bin < size")
"""

import ctypes

from torch import _simulated_kernels as kernels

_runtime = ctypes.CDLL("libcudart.so.13")
_runtime.cudaGetErrorString.restype = ctypes.c_char_p


class _Dim3(ctypes.Structure):
    _fields_ = [(side, ctypes.c_uint) for side in "xyz"]


def launch(tensor, grid=(1, 1, 1)):
    """Starts a kernel on `tensor`, and returns its values as that kernel sees them.

    They are a NumPy array over the device's memory, so no operator runs and nothing waits.
    """
    if not tensor.is_cuda:
        raise ValueError("A kernel cannot read a tensor on the host.")
    _runtime.cudaLaunchKernel(None, _Dim3(*grid), _Dim3(32, 1, 1), None, 0, None)
    if error := _runtime.cudaGetLastError():
        raise RuntimeError(f"CUDA error: {_runtime.cudaGetErrorString(error).decode()}")
    with kernels.below_every_other_key():
        return kernels.on_host(tensor).numpy()


def assert_fails(device, condition):
    kernels.fail(device, kernels.ASSERT, condition)


def faults(device):
    kernels.fail(device, kernels.ILLEGAL_ACCESS)


def waits():
    """Returns how often this process has waited for a GPU."""
    return kernels._gpu.waits()
