"""Defines `Remap`, a change of all the values of one field that lie in a range."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from badbatch.batch.tree import Node


@dataclass(frozen=True)
class Remap:
    pattern: str  # of the field's leaves: inputs[1][*]['labels']
    among: tuple[float, float] | None = (-math.inf, math.inf)  # None: NaN and the infinities
    to: float | None = None
    add: int = 0  # unless they are set `to` a value
    column: int | None = None  # only at this index of the last dimension

    def applied(self, leaf: Node) -> Any:
        """Returns the leaf's value as changed. An integer type grows where it has to."""
        if leaf.pattern != self.pattern or leaf.is_set or (old := leaf.numbers()) is None:
            return leaf.value
        wide = old if old.dtype.kind == "f" else old.astype(np.int64)
        if self.among is None:
            marks = ~np.isfinite(wide)
        else:
            marks = (wide >= self.among[0]) & (wide <= self.among[1])
        if self.column is not None:
            marks = marks & (np.arange(wide.shape[-1]) == self.column)
        new = np.where(marks, wide + self.add if self.to is None else self.to, wide)
        fits = old.dtype.kind in "fb" or np.array_equal(new.astype(old.dtype), new)
        if isinstance(leaf.value, torch.Tensor):
            tensor = torch.as_tensor(new).to(leaf.value.dtype if fits else torch.int64)
            return tensor.requires_grad_(leaf.value.requires_grad)
        new = new.astype(old.dtype if fits else np.int64)
        return new if leaf.is_array else type(leaf.value)(new.tolist())
