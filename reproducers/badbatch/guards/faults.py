"""What happens when the guard's own code fails: the user's run goes on, with a warning."""

import warnings

from badbatch.guards.table import ILLEGAL_ACCESS

# After one of these, every call on the device fails with the same message.
_LASTING_ERRORS = (
    "device-side assert triggered",
    ILLEGAL_ACCESS,
    "unspecified launch failure",
    "an illegal instruction was encountered",
    "misaligned address",
    "hardware stack error",
    "operation not supported on global/shared address space",
    "invalid program counter",
    "the launch timed out",
    "uncorrectable ECC error",
)


def is_dead_context(error: Exception) -> bool:
    """Returns whether the error says that a kernel has killed the CUDA context.

    CUDA reports a failed kernel at a later call that waits for the device, and that may be one of
    our checks. The error is then the user's, and must reach them.
    """
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _LASTING_ERRORS)


def describe(error: Exception) -> str:
    """Returns the error's type and first line. Its traceback would keep large tensors alive."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def warn_without_raising(message: str) -> None:
    """Issues a `RuntimeWarning`, and only shows it where the filters would make it an error."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, __file__, 0)
