"""Hears of the files that a script maps with NumPy, and of each slice that it takes of them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from badbatch.processes.patching import around, wrapped

MAX_FILES = 1024
CHUNK = 1 << 24  # values

Mapped = np.memmap[Any, Any]


@dataclass(frozen=True)
class TokenFile:
    """A run of integers in a file."""

    path: str
    dtype: np.dtype[Any]
    start: int  # in bytes, after any header
    size: int

    @classmethod
    def of(cls, array: Any) -> "TokenFile | None":
        """Returns the whole of what was mapped, also for a slice of it."""
        while isinstance(array, np.memmap) and isinstance(array.base, np.memmap):
            array = array.base
        is_run = isinstance(array, np.memmap) and array.ndim == 1 and array.dtype.kind in "iu"
        if not (is_run and array.filename):
            return None
        return cls(os.fspath(array.filename), array.dtype, array.offset, len(array))

    @property
    def name(self) -> str:
        return os.path.relpath(self.path)

    def values(self) -> np.ndarray[Any, Any]:
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.start, self.size))

    def chunks(self) -> Iterator[tuple[int, np.ndarray[Any, Any]]]:
        """Yields its values in parts that fit the memory, each with the index of its first."""
        values = self.values()
        return ((start, values[start : start + CHUNK]) for start in range(0, self.size, CHUNK))

    def offset_of(self, index: int) -> int:
        """Returns where a value stands in the file, counted in values and with any header."""
        return self.start // self.dtype.itemsize + index


_opened: dict[TokenFile, None] = {}


def opened() -> list[TokenFile]:
    """Returns the files that the script has mapped and that still exist, even if unmapped now."""
    return [each for each in [*_opened] if os.path.isfile(each.path)]


def remembering() -> contextlib.AbstractContextManager[None]:
    def new(original: Callable[..., Mapped], /, *args: Any, **kwargs: Any) -> Mapped:
        array = original(*args, **kwargs)
        if len(_opened) < MAX_FILES and (file := TokenFile.of(array)):
            _opened[file] = None
        return array

    return wrapped(np.memmap, "__new__", around(new))


def replacing_slices(
    replace: Callable[[TokenFile, Mapped], Any],
) -> contextlib.AbstractContextManager[None]:
    """Hands the script `replace(file, slice)` for each slice that it takes of a token file."""

    def item(original: Callable[..., Any], array: Mapped, index: Any) -> Any:
        part = original(array, index)
        file = TokenFile.of(array) if isinstance(index, slice) else None
        return replace(file, part) if file else part

    return wrapped(np.memmap, "__getitem__", around(item))
