"""Collects what goes into a bundle beside its step: a stand-in for each tensor, and the notes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from badbatch.integrations import deepspeed, sharding
from badbatch.live import host_copies
from badbatch.live.capturing.recorder import RecordedStep

Placed = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Draft:
    step: RecordedStep | None
    scratch: Path  # for the code that is generated
    stand_in: Placed | None = None  # by default, each tensor gets a copy that can be saved
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    _is_dead: bool = field(default_factory=lambda: host_copies.device_is_dead())

    def note(self, text: str) -> None:
        self.notes[text] = None

    def note_model(self, model: torch.nn.Module) -> None:
        assert self.step
        name = sharding.plain_class(sharding.inside_wrapper(model)).__name__
        self.note(f"Captured in {self.step.name}. The model's class is {name}.")
        if sharding.has_shards(model):
            self.note("The model was sharded. The parts that other ranks held are zeros here.")

    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns what stands for the tensor in the bundle."""
        if self.stand_in:
            return self.stand_in(tensor)
        if sharding.is_sharded(tensor) and not self._is_dead:
            return host_copies.like(tensor, sharding.with_own_shard(tensor))
        if deepspeed.is_managed(tensor) and not self._is_dead:
            return host_copies.like(tensor, deepspeed.with_own_part(tensor))
        is_lost = self._is_dead and (tensor.is_cuda or sharding.is_sharded(tensor))
        if not (tensor.is_meta or is_lost):
            # A trial on the host must not write to what was kept.
            return tensor if isinstance(tensor, torch.nn.Parameter) else host_copies.copied(tensor)
        if self.step is None or (copy := self.step.weights.copy_of(tensor)) is None:
            self.note("Large tensors that had no copy on the host were replaced by zeros.")
            return host_copies.zeroed(tensor)
        if self.step.weights.step != self.step.name:
            self.note(
                "The device could no longer be read, so the weights are older than the failing "
                f"step: they are from before {self.step.weights.step}."
            )
        return copy
