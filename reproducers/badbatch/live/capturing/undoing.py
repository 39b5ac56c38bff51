"""Undoes some calls of a model in training, or says why that cannot be done."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from badbatch.hooks import internals, updates
from badbatch.integrations import sharding
from badbatch.live.capturing import ranks
from badbatch.live.capturing.recorder import RecordedStep

Draws = tuple[bytes, ...]  # the states of the generators before some calls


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

    @property
    def draws(self) -> Draws:
        states = (
            x for s in self.steps[:1] for x in (s.keys["rng_state"], *s.cuda_rng_states.values())
        )
        return tuple(each.numpy().tobytes() for each in states)

    def agree(self, is_so: bool) -> bool:
        """Returns whether it is so on any rank that makes these calls."""
        return ranks.on_any_rank(is_so) if self.is_shared else is_so

    def why_lasting(self) -> str | None:
        if ranks.has_peers() and not self.is_shared:
            return (
                "its ranks do not all share the model by DDP or FSDP, and so cannot agree on that"
            )
        if lost := [name for step in self.steps for _, name in step.state.lost_buffers()]:
            return f"it has changed the large buffer `{lost[0]}`, of which there is no copy yet"
        return self.obstacle

    def undo(self, with_draws: bool) -> None:
        for step in self.steps:
            step.state.restore()
        for step in self.steps[:1] if with_draws else ():
            step.rewind_generators()


class TrainedModel:
    """Knows whether the ranks share a model, and counts the writes to its weights."""

    def __init__(self, module: nn.Module) -> None:
        self.is_shared = ranks.trains_in_lockstep(module)
        # Sharding writes to the weights by itself.
        self._weights = [] if sharding.needs_other_ranks(module) else [*module.parameters()]
        self.first_writes = self.writes

    @property
    def writes(self) -> int:
        """Grows with each write to a weight."""
        return sum(map(internals.version_of, self._weights))


def why_no_optimizer_will_do(optimizers: Collection[type]) -> str | None:
    """Says why no update can be withheld, if so. `optimizers` are the classes that have stepped."""
    kinds = optimizers or {type(each) for each in updates.optimizers()}
    if any(issubclass(each, torch.optim.LBFGS) for each in kinds):
        return "LBFGS changes the weights between its calls of the model"
    return None if kinds else "the script has no optimizer whose update could be withheld"
