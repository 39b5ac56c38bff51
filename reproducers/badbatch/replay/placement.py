"""Puts a bundle, which was loaded on the host, on the device that replays it."""

from collections.abc import Iterable
from typing import Any

import torch

from badbatch.axes.tree import Node
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.state import reachable


def host_leaves(bundle: Bundle, root: Node) -> frozenset[str]:
    """The paths of the batch's tensors that must not move to a GPU."""
    tensors = [leaf for leaf in root.leaves() if isinstance(leaf.value, torch.Tensor)]
    left = [leaf for leaf in tensors if not bundle.was_on_gpu(leaf.value)]
    if len(left) < len(tensors):  # some were saved from a GPU, so the rest was left for a reason
        return frozenset(leaf.path for leaf in left)
    # A `PackedSequence` refuses to have its sizes anywhere else.
    return frozenset(leaf.path for leaf in left if leaf.path.endswith(".batch_sizes"))


def moved_leaf(value: Any, device: torch.device) -> Any:
    if device.type == "cpu" or not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(device).requires_grad_(value.requires_grad)


def move_model(bundle: Bundle, device: torch.device, attributes: Iterable[tuple[str, str]]) -> None:
    """`attributes` are plain tensors, which `Module.to` leaves behind, by module and name."""
    if device.type == "cpu":
        return
    parts = list(reachable(bundle.stateful))
    # Asked first: a move frees storages, whose addresses then mean nothing.
    tensors = [part for part in parts if bundle.was_on_gpu(part)]
    tensors += [getattr(bundle.model.get_submodule(path), name) for path, name in attributes]
    for part in parts:
        if isinstance(part, torch.nn.Module):
            part.to(device)
    for tensor in tensors:
        tensor.data = tensor.data.to(device)
