"""The texts of CUDA's errors, and what each one means. No other file spells one out."""

import re

from badbatch.contract.failure import Kind

ILLEGAL_ACCESS = "an illegal memory access was encountered"
MISALIGNED = "misaligned address"
BAD_MEMORY = "uncorrectable ECC error"
BAD_CONFIGURATION = "invalid configuration argument"
BAD_ARGUMENT = "invalid argument"  # CUDA 13's word for a bad grid

# The errors of CUDA's runtime. A message that holds several of these counts as the first.
KINDS = {
    "device-side assert triggered": Kind.DEVICE_ASSERT,
    ILLEGAL_ACCESS: Kind.ILLEGAL_MEMORY_ACCESS,
    "an illegal instruction was encountered": Kind.ILLEGAL_MEMORY_ACCESS,
    MISALIGNED: Kind.ILLEGAL_MEMORY_ACCESS,
    "not supported on global/shared address space": Kind.ILLEGAL_MEMORY_ACCESS,
    "unspecified launch failure": Kind.LAUNCH_FAILURE,
    "the launch timed out": Kind.LAUNCH_FAILURE,
    "hardware stack error": Kind.LAUNCH_FAILURE,
    "invalid program counter": Kind.LAUNCH_FAILURE,
    BAD_MEMORY: Kind.LAUNCH_FAILURE,
    "out of memory": Kind.OUT_OF_MEMORY,
    BAD_CONFIGURATION: Kind.LAUNCH_LIMIT,
    BAD_ARGUMENT: Kind.LAUNCH_LIMIT,
}

# How torch, Triton and NVIDIA's libraries introduce an error of the device.
PREFIXES = (
    *("CUDA error", "HIP error", "cuda runtime error", "Triton Error [CUDA]"),
    *("CUBLAS_STATUS", "cublas runtime error", "CUDNN_STATUS", "cuDNN error"),
    *("cuFFT error", "CUSPARSE_STATUS", "CUSOLVER_STATUS"),
)

# What cuBLAS and cuDNN report when they are the first to run after a failed kernel.
MASKING_STATUS = re.compile(
    r"CU(?:BLAS|DNN)_STATUS_(?:NOT_INITIALIZED|EXECUTION_FAILED|ALLOC_FAILED|INTERNAL_ERROR"
    r"|MAPPING_ERROR)|cublas runtime error : library not initialized"
    r"|CUFFT_(?:INTERNAL_ERROR|EXEC_FAILED)|CU(?:SPARSE|SOLVER)_STATUS_(?:INTERNAL_ERROR|EXECUTION_FAILED)"
    r"|Unable to find a valid cuDNN algorithm|unable to find an engine to execute"
)

_ASSERT = re.compile(r"Assertion `(.*)` failed")
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|_ALLOC_FAILED")
_WRONG_GPU = re.compile(
    r"not compiled with CUDA|not linked with support for cuda|No CUDA GPUs|no NVIDIA driver"
    r"|from the 'CUDA' backend|Cannot initialize CUDA|access accelerator|[Pp]in(ned|_)? ?memory"
    r"|invalid device ordinal|cuda:\d.*cuda:\d|torch\.cuda\.\w+Tensor|1D CPU int64 tensor"
    r"|NVIDIA driver on your system is too old|device >= 0 && device < num_gpus"
)
_SETUP = re.compile(
    r"no kernel image|driver.* (is insufficient|too old)|no NVIDIA driver|No CUDA GPUs"
    r"|not compiled with CUDA|invalid device ordinal|busy or unavailable|initialization error"
)
_NEEDS_GPU = re.compile(r"with arguments from the 'CPU' backend|\b0 active drivers")
_MIXED_DEVICES = re.compile(
    r"(on|at|in) the same device|\bcuda:\d+\b.*\bcpu\b|\bcpu\b.*\bcuda:\d+\b"
    r"|can't convert cuda:\d+ device type tensor|device type for generator"
    r"|torch\.cuda\.\w+Tensor.*should be the same|to be on (the )?(CPU|cpu|GPU|CUDA)"
    r"|must be (on|a) (CPU|CUDA)|cannot pin 'torch\.cuda|1D CPU int64 tensor|\(cpu tensor\?\)"
)


def kind_of(message: str) -> Kind | None:
    """Returns the kind of device error that a message reports, or None if it reports none."""
    if _ASSERT.search(message):
        return Kind.DEVICE_ASSERT
    is_cudas = any(prefix in message for prefix in PREFIXES)
    for text, kind in KINDS.items():
        # Any library may say "invalid argument".
        if text in message and (is_cudas or text != BAD_ARGUMENT):
            return kind
    if _NO_MEMORY.search(message):
        return Kind.OUT_OF_MEMORY
    return Kind.CUDA_ERROR if is_cudas or MASKING_STATUS.search(message) else None


def kills_context(error: BaseException) -> bool:
    """Returns whether the error says that a kernel has failed, which may have been long before."""
    kind = kind_of(str(error)) if isinstance(error, RuntimeError) else None
    return kind is not None and kind.kills_context


def failed_assert(output: str) -> str | None:
    """Returns the condition that a kernel printed; of several, the same one in any order."""
    return min(_ASSERT.findall(output), default=None)


def wants_another_gpu(message: str) -> bool:
    """Returns whether a message says that the code asked for a CUDA device that is not there."""
    return _WRONG_GPU.search(message) is not None


def is_of_setup(message: str) -> bool:
    """Returns whether it says that the driver, the GPU and the build of torch do not fit."""
    return _SETUP.search(message) is not None


def needs_gpu(message: str) -> bool:
    """Returns whether it says that an operator or Triton has no way to run on a CPU."""
    return _NEEDS_GPU.search(message) is not None


def mixes_devices(message: str) -> bool:
    """Returns whether it says that a tensor was on the host and not the GPU, or the reverse."""
    return _MIXED_DEVICES.search(message) is not None
