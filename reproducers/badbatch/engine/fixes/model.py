"""Fixes for a fault that lies in the model's state, or in how its batch was put together."""

from collections.abc import Iterator

from badbatch.engine.diagnosis.claims import BadWeight, Counter, GrowingLoss, Shifted
from badbatch.engine.fixes.fault import Fault, Proposal


def _diverged(fault: Fault) -> Iterator[Proposal]:
    if isinstance(fault.source, GrowingLoss):
        yield Proposal("learning_rate", "Lower the learning rate, or clip the gradients.")


def _bad_weight(fault: Fault) -> Iterator[Proposal]:
    if isinstance(fault.source, BadWeight) and fault.repair:
        text = (
            f"Go back to a checkpoint in which {fault.source.name} is finite, and look for the "
            "first step whose loss or gradients were not."
        )
        yield Proposal("checkpoint", text, (fault.repair,))


def _counter(fault: Fault) -> Iterator[Proposal]:
    if isinstance(fault.source, Counter) and fault.repair:
        text = (
            f"Each step moves {fault.source.name}. If it is meant to wrap around, or to start anew "
            "for each sequence, set it back to 0 before a step that would not fit."
        )
        yield Proposal("reset_counter", text, (fault.repair,))


def _shifted(fault: Fault) -> Iterator[Proposal]:
    if isinstance(fault.source, Shifted) and fault.repair:
        name = fault.facts.layout.nodes[fault.source.cell[0]].name
        text = (
            f"PyG takes a field with `index` in its name for numbers of nodes. If `{name}` holds "
            "none, rename it, or return 0 for it from `__inc__`."
        )
        yield Proposal("unshifted", text, (fault.repair,))


PROPOSERS = (_diverged, _bad_weight, _counter, _shifted)
