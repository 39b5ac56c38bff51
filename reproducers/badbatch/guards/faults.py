"""What happens when the guard's own code fails: the user's run goes on, with a warning."""

import warnings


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
