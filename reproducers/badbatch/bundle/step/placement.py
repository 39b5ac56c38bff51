"""Which tensors of a step were on a GPU. A bundle is loaded on the host, and has to remember.

A captured bundle lists them under `on_gpu`. For any other, the location tags of `torch.save` tell.
Where a part has neither, as when the batch was saved straight from the loader, all of it is moved.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from badbatch.batch.tree import Node
from badbatch.bundle.step.runtime import reachable
from badbatch.hooks import internals


@dataclass(frozen=True)
class Placement:
    """The tensors that go to the GPU. None stands for all of them."""

    model: tuple[Tensor, ...] | None = None  # with those of the loss, the step function and globals
    batch: tuple[Tensor, ...] | None = None

    def host_leaves(self, batch: Node) -> frozenset[str]:
        """Returns the paths of the batch's tensors that stay on the host."""
        leaves = [leaf for leaf in batch.leaves() if isinstance(leaf.value, Tensor)]
        if not self.batch:
            return frozenset(() if self.batch is None else (leaf.path for leaf in leaves))
        # An adapter may make leaves of its own, such as the rows of a `PackedSequence`. Those go.
        left = _addresses(reachable_tensors(batch.value)) - _addresses(self.batch)
        return frozenset(leaf.path for leaf in leaves if _addresses([leaf.value]) & left)

    def as_key(self) -> dict[str, list[Tensor]]:
        """Returns the bundle's `on_gpu`. A pickle keeps identity, so this stores no values."""
        parts = {"model": self.model, "batch": self.batch}
        return {name: list(tensors) for name, tensors in parts.items() if tensors is not None}


def placement_of(
    model: Any, batch: Any, listed: Mapping[str, Iterable[Tensor]], tagged: Collection[int]
) -> Placement:
    """Finds the tensors of the model and of the batch that were on a GPU.

    `listed` is the bundle's `on_gpu`, and `tagged` holds the addresses of storages saved from one.
    """

    def on_gpu(name: str, part: Any) -> tuple[Tensor, ...] | None:
        tensors = reachable_tensors(part) if tagged else []
        found = [each for each in tensors if not _addresses([each]).isdisjoint(tagged)]
        if name in listed:
            return (*listed[name], *found)
        # `model.cpu()` before saving leaves a plain attribute behind, which then says nothing.
        weights = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
        is_telling = not weights or not _addresses(weights).isdisjoint(tagged)
        empty = (each for each in tensors if not _addresses([each]))  # no tag reaches these
        return (*found, *empty) if found and is_telling else None

    return Placement(on_gpu("model", model), on_gpu("batch", batch))


def reachable_tensors(value: Any) -> list[Tensor]:
    return [each for each in reachable(value) if isinstance(each, Tensor)]


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the addresses of their storages, without the 0 that all empty ones share."""
    return {x.untyped_storage().data_ptr() for x in tensors if internals.has_values(x)} - {0}
