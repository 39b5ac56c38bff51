"""Converts a number to the nearest one that a leaf can hold, so that an edit never wraps around."""

import math
from typing import Any

import numpy as np
import torch


def fitted(value: float, like: Any) -> float | None:
    """Returns the number nearest to `value` in the type of `like`, an array or a plain number.

    An integer type rounds it, and any type limits it to its range. Returns None if no number is
    nearest, as for NaN in an integer type. The cell then keeps the value that it has.
    """
    is_float, low, high = _range_of(like)
    is_finite = isinstance(value, int) or math.isfinite(value)
    if is_float and not is_finite:
        return float(value)
    if value != value or not (is_finite or math.isfinite(high)):
        return None
    nearest = min(max(value, low), high)
    return float(nearest) if is_float else round(nearest)


def plain_number(value: float, like: Any) -> Any:
    """Returns what replaces `like`, a Python or NumPy scalar, when it is edited to `value`."""
    number = fitted(value, like)
    if number is None:
        return like
    # A subclass such as an `IntEnum` may refuse the value, and gives way to a plain number.
    return type(like)(number) if isinstance(like, bool | np.generic) else number


def _range_of(like: Any) -> tuple[bool, float, float]:
    """Returns whether a type is floating point, and its lowest and highest finite values."""
    if isinstance(like, torch.Tensor):
        if like.dtype is torch.bool:
            return False, 0, 1
        limits = (torch.finfo if like.is_floating_point() else torch.iinfo)(like.dtype)
        return like.is_floating_point(), limits.min, limits.max
    if isinstance(like, int) and not isinstance(like, bool):
        return False, -math.inf, math.inf
    dtype = np.asarray(like).dtype
    if dtype.kind == "f":
        return True, float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (False, 0, 1) if dtype.kind == "b" else (False, np.iinfo(dtype).min, np.iinfo(dtype).max)
