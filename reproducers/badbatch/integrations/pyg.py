"""PyTorch Geometric: its graphs, and batches of them."""

import copy
import sys
from typing import Any

from badbatch.integrations.offers import Adapter, Recipe, is_instance

_DATA = "torch_geometric.data"


def _is_graph(value: Any) -> bool:
    return is_instance(value, _DATA, "Data")


def _is_batch(value: Any) -> bool:
    """Returns whether it is a `Batch` that can be rebuilt from its graphs, with all its fields."""
    made_from = getattr(value, "_slice_dict", None) if is_instance(value, _DATA, "Batch") else None
    return made_from is not None and set(value.keys()) <= {*made_from, "batch", "ptr", "num_nodes"}


def _join_fields(graph: Any, fields: dict[str, Any]) -> Any:
    joined = copy.copy(graph)
    for key, value in fields.items():
        joined[key] = value
    return joined


def _split_stores(graph: Any) -> dict[Any, dict[str, Any]]:
    return {kind: store.to_dict() for kind, store in graph.node_items() + graph.edge_items()}


def _join_stores(graph: Any, stores: dict[Any, dict[str, Any]]) -> Any:
    joined = copy.copy(graph)
    for kind, fields in stores.items():
        joined[kind].update(fields)
    return joined


def _recipe(value: Any) -> Recipe | None:
    if _is_batch(value):
        return Recipe(sys.modules[_DATA].Batch.from_data_list, (value.to_data_list(),))
    return Recipe(type(value), (), value.to_dict()) if _is_graph(value) else None


RECIPES = [_recipe]
ADAPTERS = [
    Adapter(
        _is_batch,
        lambda batch: batch.to_data_list(),
        lambda _, graphs: sys.modules[_DATA].Batch.from_data_list(graphs),
    ),
    Adapter(_is_graph, lambda graph: graph.to_dict(), _join_fields, ".{}"),
    Adapter(lambda value: is_instance(value, _DATA, "HeteroData"), _split_stores, _join_stores),
]
