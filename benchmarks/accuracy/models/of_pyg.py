"""Graph classifiers on the layers of PyG, with random weights."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric import data
from torch_geometric import nn as gnn

from benchmarks.accuracy.subject import Architecture, Subject, graph_path, of_graphs

WIDTH = 8

_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GCNConv": lambda: gnn.GCNConv(WIDTH, WIDTH),
    "SAGEConv": lambda: gnn.SAGEConv(WIDTH, WIDTH),
    "GATConv": lambda: gnn.GATConv(WIDTH, WIDTH // 2, heads=2),
    "GINConv": lambda: gnn.GINConv(nn.Linear(WIDTH, WIDTH)),
    "GraphConv": lambda: gnn.GraphConv(WIDTH, WIDTH),
    "TransformerConv": lambda: gnn.TransformerConv(WIDTH, WIDTH),
}


class GraphClassifier(nn.Module):
    def __init__(self, embed: nn.Module, layers: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.embed, self.layers, self.head = embed, nn.ModuleList(layers), head

    def forward(self, graphs: data.Batch) -> Tensor:
        x = self.embed(graphs.x)
        for layer in self.layers:
            x = layer(x, graphs.edge_index).tanh()
        return self.head(gnn.global_mean_pool(x, graphs.batch, size=graphs.num_graphs))


def _build(name: str, rng: random.Random, fault: str) -> Subject:
    classes, atoms, rows = rng.randint(2, 9), rng.randint(10, 60), rng.randint(1, 8)
    has_ids = fault == "id" or (fault != "NaN" and rng.random() < 0.3)
    graphs = [
        {
            "x": torch.randint(0, atoms, (nodes,)) if has_ids else torch.randn(nodes, 5),
            "edge_index": torch.randint(0, nodes, (2, rng.randint(nodes, 3 * nodes))),
        }
        for nodes in (rng.randint(4, 20) for _ in range(rows))
    ]
    embed = nn.Embedding(atoms, WIDTH) if has_ids else nn.Linear(5, WIDTH)
    layers = [_LAYERS[name]() for _ in range(rng.randint(1, 2))]
    head: nn.Module = nn.Linear(WIDTH, classes)
    loss_fn: nn.Module = nn.CrossEntropyLoss()
    targets = torch.randint(0, classes, (rows,))
    if fault == "NaN":
        head, loss_fn = nn.Sequential(head, nn.Sigmoid()), nn.BCELoss()
        targets = torch.randint(0, 2, (rows, classes)).float()
    chosen = graph_path(rng.randrange(rows), "x")
    return Subject(
        GraphClassifier(embed, layers, head),
        of_graphs(graphs, targets),
        {},
        loss_fn,
        tables={chosen: atoms} if has_ids else {},
        classes=classes,
        features=chosen,
    )


ARCHITECTURES = tuple(
    Architecture(name, ("edge", "id", "label", "NaN"), partial(_build, name)) for name in _LAYERS
)
