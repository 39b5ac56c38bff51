"""A model with a batch, and what is known about both before any fault is planted."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

# Tensors by the path that a report gives them: `inputs['ids']`, `inputs['graphs'][2].x`, `targets`.
Batch = dict[str, Tensor]

TARGETS = "targets"
GRAPHS = "inputs['graphs']"


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    batch: Batch
    axes: Mapping[str, str]
    """A letter for each dimension of each tensor: `b` for rows, `l` and `t` for two lengths,
    `h` and `w` for an image's sides, and `.` for one that cannot be cut. Empty for graphs."""
    loss_fn: nn.Module | None = None
    tables: Mapping[str, int] = field(default_factory=dict)
    """The rows of the table that each tensor of ids is looked up in."""
    labels: str = TARGETS
    classes: int = 0
    positions: int = 0
    features: str = ""
    mask: str = ""
    hidden: bool = False
    """What the mask holds over padding."""


@dataclass(frozen=True)
class Architecture:
    name: str
    faults: tuple[str, ...]
    build: Callable[[random.Random, str], Subject]
    """Takes the kind of fault, since a NaN raises only in a head that ends in `BCELoss`."""


def path_of(keyword: str) -> str:
    return f"inputs[{keyword!r}]"


def graph_path(row: int, name: str) -> str:
    return f"{GRAPHS}[{row}].{name}"


def graphs_in(batch: Batch) -> list[dict[str, Tensor]]:
    graphs: dict[int, dict[str, Tensor]] = {}
    for path, tensor in batch.items():
        if found := re.fullmatch(re.escape(GRAPHS) + r"\[(\d+)\]\.(\w+)", path):
            graphs.setdefault(int(found[1]), {})[found[2]] = tensor
    return [graphs[row] for row in sorted(graphs)]


def of_graphs(graphs: list[dict[str, Tensor]], targets: Tensor) -> Batch:
    tensors = {graph_path(row, k): v for row, graph in enumerate(graphs) for k, v in graph.items()}
    return {**tensors, TARGETS: targets}


def keywords(batch: Batch) -> dict[str, Any]:
    """Returns copies of the model's arguments, so that no run can change the batch."""
    batch = {path: tensor.clone() for path, tensor in batch.items()}
    if graphs := graphs_in(batch):
        from torch_geometric import data

        return {"graphs": data.Batch.from_data_list([data.Data(**graph) for graph in graphs])}
    return {path.split("'")[1]: tensor for path, tensor in batch.items() if path != TARGETS}


def batch_of(inputs: Mapping[str, Any], targets: Tensor | None) -> Batch:
    """Undoes `keywords`."""
    if "graphs" in inputs:
        assert targets is not None
        return of_graphs([graph.to_dict() for graph in inputs["graphs"].to_data_list()], targets)
    batch = {path_of(keyword): tensor for keyword, tensor in inputs.items()}
    return batch if targets is None else {**batch, TARGETS: targets}


def elements(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in batch.values())
