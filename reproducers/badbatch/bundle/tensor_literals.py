"""Writes a tensor as a short expression, which may need a few assignments after it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from badbatch.batch.array import Array
from badbatch.bundle.literals import number_literal

MAX_PLAIN = 8  # values that are listed even if they follow a pattern
MAX_CHARACTERS = 240  # of a list of values
MAX_ASSIGNMENTS = 4
_IMPLIED = (torch.float32, torch.int64, torch.bool)  # by the numbers in a literal


@dataclass(frozen=True)
class TensorSource:
    expression: str
    assignments: tuple[str, ...] = ()  # each follows the tensor's name: "[0, 5] = 7"

    def statements(self, name: str) -> list[str]:
        return [f"{name} = {self.expression}", *(name + each for each in self.assignments)]


def of_tensor(tensor: torch.Tensor, room: int = MAX_CHARACTERS) -> TensorSource | None:
    """Writes a tensor by its pattern, or as a list within `room` characters. Else None."""
    dtype = tensor.dtype
    if not tensor.numel():
        return of_zeros(tensor.shape, dtype)
    if dtype.is_complex or tensor.is_quantized:
        return None
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4  # NumPy lacks most of those
    values = (tensor.float() if is_narrow else tensor).numpy(force=True)
    return _of_array(values, dtype) or _listed(values, dtype, room)


def _of_array(values: Array, dtype: torch.dtype) -> TensorSource | None:
    if values.size <= MAX_PLAIN and (values.size == 1 or values.any()):
        return _listed(values, dtype)
    ways = (_constant, _progression, _repeated, _nearly_constant, _listed, _nearly_counting)
    return next(filter(None, (way(values, dtype) for way in ways)), None)


def of_zeros(shape: Sequence[int], dtype: torch.dtype, function: str = "zeros") -> TensorSource:
    sizes = ", ".join(map(str, shape)) or "()"
    typed = "" if dtype is torch.float32 else f", dtype={dtype}"
    return TensorSource(f"torch.{function}({sizes}{typed})")


def _filled(shape: tuple[int, ...], value: Any, dtype: torch.dtype) -> TensorSource:
    if value in (0, 1):
        return of_zeros(shape, dtype, "ones" if value else "zeros")
    return TensorSource(f"torch.full({shape}, {number_literal(value)}{_typed(dtype)})")


def _constant(values: Array, dtype: torch.dtype) -> TensorSource | None:
    first = values.flat[0]
    return _filled(values.shape, first, dtype) if _same(values, first).all() else None


def _progression(values: Array, dtype: torch.dtype) -> TensorSource | None:
    flat = values.ravel()
    if flat.dtype.kind == "b" or not np.isfinite(flat).all():
        return None
    start, step = int(flat[0]), int(flat[1]) - int(flat[0])
    if not step or abs(start) + abs(step) * flat.size >= 2**62:
        return None
    counted = start + step * np.arange(flat.size)
    if (flat == counted).all():
        return TensorSource(_arange(start, step, values.shape) + _cast(dtype))
    period = int(flat.max()) + 1
    if (start, step) == (0, 1) and (flat == counted % period).all():
        return TensorSource(f"{_arange(0, 1, values.shape)}.remainder({period}){_cast(dtype)}")
    return None


def _repeated(values: Array, dtype: torch.dtype) -> TensorSource | None:
    """Matches a tensor that is the same all along some dimension, such as equal rows."""
    part = values
    for dim in range(values.ndim):
        first = part.take([0], dim)
        part = first if _same(part, first).all() else part
    source = _of_array(part, dtype) if part.size < values.size else None
    if source is None or source.assignments:
        return None
    times = ", ".join(str(a // b) for a, b in zip(values.shape, part.shape, strict=True))
    return TensorSource(f"{source.expression}.repeat({times})")


def _nearly_constant(values: Array, dtype: torch.dtype) -> TensorSource | None:
    if values.size <= 2 * MAX_PLAIN:
        return None
    for usual in dict.fromkeys(values.flat[at] for at in (0, values.size // 2, -1)):
        if assignments := _assignments(values, ~_same(values, usual)):
            return TensorSource(_filled(values.shape, usual, dtype).expression, assignments)
    return None


def _nearly_counting(values: Array, dtype: torch.dtype) -> TensorSource | None:
    differs = values != np.arange(values.size).reshape(values.shape)
    assignments = _assignments(values, differs) if values.dtype.kind == "i" else ()
    counting = _arange(0, 1, values.shape) + _cast(dtype)
    return TensorSource(counting, assignments) if assignments else None


def _listed(values: Array, dtype: torch.dtype, room: int = MAX_CHARACTERS) -> TensorSource | None:
    def nested(part: Any) -> str:
        return f"[{', '.join(map(nested, part))}]" if part.ndim else number_literal(part)

    if 3 * values.size > room or len(text := nested(values)) > room:
        return None
    return TensorSource(f"torch.tensor({text}{_typed(dtype)})")


def _assignments(values: Array, differs: Array) -> tuple[str, ...]:
    """Returns one for each run of equal values that `differs` marks, or none if they are many."""
    found = []
    for assignment in _runs(values, differs):
        found.append(assignment)
        if len(found) > MAX_ASSIGNMENTS:
            return ()
    return tuple(found)


def _runs(values: Array, differs: Array) -> Iterator[str]:
    flat, left, width = values.ravel(), differs.flatten(), values.shape[-1]
    while left[start := int(left.argmax())]:
        *row, column = map(int, np.unravel_index(start, values.shape))
        same = _same(flat[start : start + width - column], flat[start])
        length = len(same) if same.all() else int(same.argmin())
        left[start : start + length] = False
        last = str(column) if length == 1 else f"{column}:{column + length}"
        yield f"[{', '.join([*map(str, row), last])}] = {number_literal(flat[start])}"


def _arange(start: int, step: int, shape: tuple[int, ...]) -> str:
    stop = start + step * math.prod(shape)
    bounds = [start, stop, step] if step != 1 else [start, stop] if start else [stop]
    view = f".view({', '.join(map(str, shape))})" if len(shape) > 1 else ""
    return f"torch.arange({', '.join(map(str, bounds))}){view}"


def _cast(dtype: torch.dtype) -> str:
    """Counting is done in int64. A narrower type overflows, and some have no `arange`."""
    return "" if dtype is torch.int64 else f".to({dtype})"


def _typed(dtype: torch.dtype) -> str:
    return "" if dtype in _IMPLIED else f", dtype={dtype}"


def _same(values: Array, other: Any) -> Array:
    return np.asarray((values == other) | ((values != values) & (other != other)))
