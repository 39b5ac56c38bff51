"""Undoes some calls of a model in training, or says why that cannot be done."""

from dataclasses import dataclass, field

import torch
from torch import nn

from badbatch.hooks import internals
from badbatch.integrations import sharding
from badbatch.live.capturing import ranks
from badbatch.live.capturing.recorder import RecordedStep


@dataclass
class Calls:
    """The calls since the latest backward pass, or since the latest update."""

    first: dict[int, RecordedStep] = field(default_factory=dict)  # of each model, by its id
    count: int = 0
    is_shared: bool = False  # every rank makes them
    obstacle: str | None = None

    def add(self, step: RecordedStep, is_shared: bool) -> None:
        self.first.setdefault(id(step.state.model), step)
        self.count += 1
        self.is_shared |= is_shared

    @property
    def steps(self) -> list[RecordedStep]:
        return [step for step in self.first.values() if step.state.is_alive]

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for step in self.steps for weight in step.state.model.parameters()]

    def why_lasting(self) -> str | None:
        if ranks.has_peers() and not self.is_shared:
            return (
                "its ranks do not all share the model by DDP or FSDP, and so cannot agree on that"
            )
        for _, name in (each for step in self.steps for each in step.state.lost_buffers()):
            return f"it has changed the large buffer `{name}`, of which there is no copy yet"
        return self.obstacle

    def undo(self, with_draws: bool) -> None:
        for step in self.steps:
            step.state.restore()
        for step in self.steps[:1] if with_draws else ():
            torch.set_rng_state(step.keys["rng_state"])
            for index, state in step.cuda_rng_states.items():
                torch.cuda.set_rng_state(state, index)


def writes_to(model: nn.Module) -> int:
    """Returns a count that grows with each write to a weight. Sharding writes to them by itself."""
    if sharding.needs_other_ranks(model):
        return 0
    return sum(map(internals.version_of, model.parameters()))
