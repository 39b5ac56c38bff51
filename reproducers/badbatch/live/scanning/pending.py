"""Follows the batches that the script has been handed, and tells which of them it is running.

A framework reads ahead, so that is not always the latest. Values tell, since a batch keeps them
when it is moved to a device.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from badbatch.batch.tree import Node, parse
from badbatch.contract.errors import BadInput
from badbatch.hooks import internals
from badbatch.hooks.sites import locals_of
from badbatch.live.scanning.flat_batches import FlatBatches
from badbatch.live.scanning.ledger import Conviction, Fault, LoaderLoop, ScanBatch
from badbatch.live.scanning.limits import Leaf
from badbatch.live.scopes import parts_of

MAX_READ_AHEAD = 256
SIGNATURE_VALUES = 2048

Signature = tuple[int, bytes]


@dataclass(eq=False)
class Pass:
    """One iterator of a loader."""

    loop: LoaderLoop
    identify: Callable[[int, Fault], Conviction]
    stacks_rows: bool  # row n of each tensor is known to be sample n
    waiting: "deque[PendingBatch]" = field(default_factory=lambda: deque(maxlen=MAX_READ_AHEAD))
    reads_ahead: bool = False
    running: "PendingBatch | None" = None
    flat: FlatBatches = field(default_factory=FlatBatches)

    def has_size(self, size: int) -> bool:
        """Returns whether a batch of this size is with the script, and not yet settled."""
        return any(x and len(x.plan.rows) == size for x in (*self.waiting, self.running))


@dataclass(eq=False)
class PendingBatch:
    """A batch that the script has, and the faults that it has shown so far."""

    origin: Pass
    plan: ScanBatch
    value: Any
    row_faults: dict[int, Fault] = field(default_factory=dict)  # by position in the data set
    fault: Fault | None = None  # the first that no row is known to have caused

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return _nodes(self.value)

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {node.path: node.value for node in self.nodes if _is_readable(node.value)}

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        self.origin.flat.learn(self.value, self.nodes)
        return [Leaf(node.pattern, node.shape, node.numbers()) for node in self.nodes]

    @functools.cached_property
    def signatures(self) -> set[Signature]:
        return set(map(_signature, self.tensors.values()))

    def path_of(self, tensor: torch.Tensor) -> str | None:
        """Returns the path of the batch's tensor that has these values, in whatever shape."""
        for path, own in self.tensors.items():
            if own.numel() == tensor.numel():
                ours, theirs = (x.detach().cpu().reshape(-1).double() for x in (own, tensor))
                if torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True):
                    return path
        return None


@dataclass(frozen=True)
class Lineup:
    """The batches of one loader that a step may be running."""

    candidates: list[PendingBatch]
    of_other_loaders: list[PendingBatch]

    def given_to(self, arguments: Any) -> PendingBatch | None:
        """Returns the batch that shares the most tensors with a call's arguments."""
        return self._most_alike(x.value for x in _nodes(arguments) if _is_readable(x.value))

    def held_by(self, frames: Iterable[FrameType]) -> PendingBatch | None:
        """Returns the batch that the innermost possible frame has in its variables."""
        for frame in frames:
            tensors = (x for value in locals_of(frame).values() for x in parts_of(value))
            if found := self._most_alike(filter(_is_readable, tensors)):
                return found
        return None

    def _most_alike(self, tensors: Iterable[torch.Tensor]) -> PendingBatch | None:
        own = [each.signatures for each in self.candidates]
        sizes = {size for signatures in own for size, _ in signatures}
        seen = {_signature(tensor) for tensor in tensors if tensor.numel() in sizes}
        # A mask or a batch of equal labels is the same in many batches, and tells nothing.
        seen -= set().union(
            *(x.signatures for x in self.of_other_loaders if x.signatures not in own)
        )
        shared = [signatures & seen for signatures in own]
        best = max(range(len(own)), key=lambda n: len(shared[n]))
        is_clear = all(
            x == own[best] for x, y in zip(own, shared, strict=True) if y == shared[best]
        )
        return self.candidates[best] if shared[best] and is_clear else None


def _signature(tensor: torch.Tensor) -> Signature:
    flat = tensor.detach().reshape(-1)
    spread = flat[:: len(flat) // SIGNATURE_VALUES + 1]
    return len(flat), spread.cpu().float().numpy().tobytes()


def _nodes(value: Any) -> list[Node]:
    try:
        return list(parse({"batch": value}).leaves())
    except BadInput:  # nested too deeply to be a batch
        return []


def _is_readable(value: Any) -> bool:
    is_real = isinstance(value, torch.Tensor) and not (value.is_complex() or value.is_quantized)
    return is_real and internals.has_values(value)
