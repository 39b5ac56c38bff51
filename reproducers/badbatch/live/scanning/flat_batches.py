"""Takes apart the usual kind of batch, a list or a mapping of tensors, without parsing each one.

A quick scan of a cheap data set would otherwise spend much of its time on that.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from badbatch.batch.tree import Node
from badbatch.live.scanning.limits import Leaf


class FlatBatches:
    """Knows the names of the fields from the latest such batch that was parsed."""

    def __init__(self) -> None:
        self._kind: Hashable = None
        self._fields: list[str] = []

    def learn(self, batch: Any, leaves: Sequence[Node]) -> None:
        kind, tensors = _kind_and_tensors(batch)
        is_real = not any(each.is_complex() for each in tensors)
        if kind and is_real and [*map(id, tensors)] == [id(each.value) for each in leaves]:
            self._kind, self._fields = kind, [each.pattern for each in leaves]

    def leaves(self, batch: Any) -> list[Leaf] | None:
        """Returns None for a batch of another kind, or one whose values NumPy cannot share."""
        kind, tensors = _kind_and_tensors(batch)
        if kind is None or kind != self._kind:
            return None
        try:
            arrays = [each.numpy() for each in tensors]
        except (TypeError, RuntimeError):
            return None
        return [Leaf(name, x.shape, x) for name, x in zip(self._fields, arrays, strict=True)]


def _kind_and_tensors(batch: Any) -> tuple[Hashable, Sequence[torch.Tensor]]:
    """Returns all that the fields' names depend on, or None if it is not flat; and its tensors."""
    keys, parts = (), batch
    if type(batch) not in (list, tuple):
        keys, parts = (
            (tuple(batch), [*batch.values()]) if isinstance(batch, Mapping) else ((), [batch])
        )
    forms = [(each.ndim, each.dtype) for each in parts if type(each) is torch.Tensor]
    return ((type(batch), keys, *forms), parts) if len(forms) == len(parts) else (None, ())
