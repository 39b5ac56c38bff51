"""Maps large files of weights, so that only the pages that a step reads take memory."""

import contextlib
import mmap
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from badbatch.hooks.redirect import replaced

LEAST_BYTES = 16 << 20  # a smaller file is read, and so cannot change under a job
# Linux refuses a private mapping that is larger than its memory, unless told not to reserve any.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


@contextlib.contextmanager
def mapping() -> Iterator[None]:
    """Has `torch.load` and safetensors map files privately, in a way that `release` can free."""
    ours = [(torch.UntypedStorage, "from_file", staticmethod(_from_file))]
    with replaced(ours if hasattr(mmap, "MAP_PRIVATE") else []):
        yield


def release() -> None:
    """Lets go of the pages that this process has read, and of anything that it wrote to them."""
    for each in _mappings:
        each.madvise(mmap.MADV_DONTNEED)


def _from_file(filename: str, shared: bool = False, nbytes: int = 0, **_: Any) -> Any:
    with open(filename, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
    _mappings.add(mapped)
    return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
