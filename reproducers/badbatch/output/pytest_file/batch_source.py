"""Writes the smallest batch as statements, so that a reader sees its values."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from badbatch.batch.tree import Node
from badbatch.bundle import tensor_literals
from badbatch.bundle.literals import literal, refuse
from badbatch.bundle.packing import pack, tensors_of
from badbatch.bundle.step.value_source import TEST_VARIABLES, ValueWriter
from badbatch.hooks import internals
from badbatch.replay.slicing.listing import unique, variable

MAX_LISTED = 8000  # characters of one tensor, before it is packed


@dataclass
class BatchSource:
    batch: Node
    device: str
    packed: list[bytes] | None = None
    """Gets the pickle of each part that has no literal, as `PACKED[n]`. Without it, it is built."""
    on_gpu: Collection[str] = ()  # the paths of the tensors that get `.cuda()`
    writer: ValueWriter = field(default_factory=ValueWriter)  # for containers, without `packed`
    _lines: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._paths = {id(node.value): node.path for node in self.batch.walk()}
        self._taken = set(TEST_VARIABLES)

    def statements(self, names: Collection[str], in_use: Collection[str]) -> list[str]:
        """Assigns these parts of the batch, and none of the variables `in_use`."""
        self._taken.update(in_use)
        for name in names:
            text = literal(self.batch.children[name].value, self._other)
            self._lines.append(f"{name} = {text}")
        return self._lines

    def _other(self, value: Any) -> str:
        path = self._paths.get(id(value), "")
        if type(value) is torch.Tensor and (text := self._tensor(value, path)):
            # A container may hand out other tensors than its leaves, which then have no path.
            moved = ".cuda()" if path in self.on_gpu or (self.on_gpu and not path) else ""
            return text + moved + (".requires_grad_()" if value.requires_grad else "")
        is_numbers = type(value) is np.ndarray and value.dtype.char in "?bBhilqefd"
        if is_numbers and (text := self._tensor(torch.tensor(value.copy()), path)):
            return f"{text}.numpy()"
        if isinstance(value, torch.device):
            return f"torch.device({literal(self.device)})"
        if self.packed is not None:
            return self._pickled(value, path)
        if isinstance(value, torch.Tensor | np.ndarray):
            refuse(value)
        return self.writer.object(value, lambda part: literal(part, self._other))

    def _tensor(self, tensor: torch.Tensor, path: str) -> str | None:
        room = tensor_literals.MAX_CHARACTERS if self.packed is None else MAX_LISTED
        found = tensor_literals.of_tensor(tensor, room) if internals.has_values(tensor) else None
        if not found:
            return None
        if not found.assignments:
            return found.expression
        self._lines += found.statements(name := unique(variable(path), self._taken))
        return name

    def _pickled(self, value: Any, path: str) -> str:
        """Writes an object as a pickle without its tensors, which follow as literals."""
        assert self.packed is not None
        names, shown = {}, []
        for number, tensor in enumerate([] if torch.is_tensor(value) else tensors_of(value), 1):
            inner = self._paths.get(id(tensor), "")
            if text := self._tensor(tensor, inner):
                names[id(tensor)] = inner.removeprefix(path) or f"tensor {number}"
                shown.append(f"{literal(names[id(tensor)])}: {text}")
        self.packed.append(pack(value, names=names))
        tensors = f", {{{', '.join(shown)}}}" if shown else ""
        return f"unpack(PACKED[{len(self.packed) - 1}]{tensors})"
