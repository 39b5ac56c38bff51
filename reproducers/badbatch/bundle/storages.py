"""Tells whether saving some views would also write values that none of them shows."""

from collections.abc import Sequence

import torch

from badbatch.hooks import internals


def hides_values(views: Sequence[torch.Tensor]) -> bool:
    """Returns whether the storage of these tensors holds more than they show.

    They must share one storage. `torch.save` and `pickle` write a storage whole.
    """
    if not all(map(internals.has_values, views)):
        return False
    covered = 0
    for start, end in sorted(filter(None, map(_byte_range, views))):
        if start <= covered:
            covered = max(covered, end)
    return covered < views[0].untyped_storage().nbytes()


def _byte_range(view: torch.Tensor) -> tuple[int, int] | None:
    """Returns the bytes of its storage that the view shows, or None if it skips some between."""
    count = 1
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size == 0 or (size > 1 and stride not in (0, count)):
            return None
        count *= size if stride else 1
    start = int(view.storage_offset()) * view.element_size()
    return start, start + count * view.element_size()
