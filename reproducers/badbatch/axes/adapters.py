"""Takes containers apart and puts them together again, each as its own type."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

Parts = dict[Any, Any] | list[Any]
"""A dict holds fields, which all stay. A list holds items, such as samples, which may go."""

SCALARS = (bool, int, float, complex, np.number, np.bool_, type(None))


@dataclass(frozen=True)
class Adapter:
    matches: Callable[[Any], bool]
    split: Callable[[Any], Parts]
    join: Callable[[Any, Any], Any]  # (the original, its parts as cut) -> a new container
    step: str = "[{!r}]"  # how a field is written in a path


def register_adapter(
    kind: type, split: Callable[[Any], Parts], join: Callable[[Any, Any], Any]
) -> None:
    """Teaches badbatch to cut instances of `kind`.

    `split(value)` returns a dict of fields, or a list of items that may be dropped.
    `join(value, parts)` returns a new instance from what is left of those, and may raise if they
    make no valid one.
    """
    _ADAPTERS.insert(0, Adapter(lambda value: isinstance(value, kind), split, join, ".{}"))


def adapter_for(value: Any) -> Adapter | None:
    if isinstance(value, (torch.Tensor, np.ndarray, str, bytes, *SCALARS)):
        return None
    return next((adapter for adapter in _ADAPTERS if adapter.matches(value)), None)


def _is_pyg(value: Any, name: str) -> bool:
    module = sys.modules.get("torch_geometric.data")
    return module is not None and isinstance(value, getattr(module, name))


def _is_graph_batch(value: Any) -> bool:
    """Only a batch that holds nothing but its graphs can be made again from them."""
    made_from = getattr(value, "_slice_dict", None) if _is_pyg(value, "Batch") else None
    return made_from is not None and set(value.keys()) <= {*made_from, "batch", "ptr", "num_nodes"}


def _join_packed(packed: PackedSequence, rows: list[torch.Tensor]) -> PackedSequence:
    return pack_sequence(rows, enforce_sorted=packed.sorted_indices is None)


def _join_mapping(mapping: Any, fields: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping) and not _is_pyg(mapping, "Data"):
        return type(mapping)(fields)
    joined = copy.copy(mapping)
    if isinstance(joined, UserDict):
        joined.data = {}  # `BatchEncoding` copies share theirs
        if getattr(joined, "_encodings", None):
            # The tokenizer's record of the whole batch would be stale, and holds its text.
            joined._encodings = None  # type: ignore[attr-defined]
    for key, value in fields.items():
        joined[key] = value
    return joined


def _join_stores(graph: Any, stores: dict[Any, dict[str, Any]]) -> Any:
    joined = copy.copy(graph)
    for kind, fields in stores.items():
        joined[kind].update(fields)
    return joined


def _split_sequence(sequence: Any) -> Parts:
    """Samples are alike. A `DataLoader`'s `[images, labels]` is not, and keeps both."""
    kinds = {(type(x), getattr(x, "ndim", None), getattr(x, "dtype", None)) for x in sequence}
    return list(sequence) if len(kinds) == 1 else dict(enumerate(sequence))


def _join_sequence(sequence: Any, parts: Parts) -> Any:
    return type(sequence)(parts.values() if isinstance(parts, dict) else parts)


def _split_dataclass(value: Any) -> Parts:
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}


def _join_dataclass(value: Any, fields: dict[str, Any]) -> Any:
    # The constructor checks the fields and derives the rest, but must not convert them twice.
    if any(isinstance(kind, dataclasses.InitVar) for kind in type(value).__annotations__.values()):
        return _join_object(value, fields)
    return _join_object(value, {**_attributes(dataclasses.replace(value, **fields)), **fields})


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    names = [*getattr(value, "__dict__", ()), *(name for name in slots if name[:2] != "__")]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _holds_data(value: Any) -> bool:
    """Tells a plain batch class from a config, a tokenizer or a module."""

    def is_data(field: Any) -> bool:
        if isinstance(field, dict):
            field = list(field.values())
        if isinstance(field, list | tuple):
            return any(map(is_data, field[:8]))
        return isinstance(field, torch.Tensor | np.ndarray)

    return not callable(value) and is_data(_attributes(value))


def _join_object(value: Any, fields: dict[str, Any]) -> Any:
    joined = copy.copy(value)
    for name, field in fields.items():
        object.__setattr__(joined, name, field)
    return joined


_ADAPTERS = [
    Adapter(lambda value: isinstance(value, PackedSequence), unpack_sequence, _join_packed),
    Adapter(
        _is_graph_batch,
        lambda batch: batch.to_data_list(),
        lambda _, graphs: sys.modules["torch_geometric.data"].Batch.from_data_list(graphs),
    ),
    Adapter(lambda value: _is_pyg(value, "Data"), lambda x: x.to_dict(), _join_mapping, ".{}"),
    Adapter(
        lambda value: _is_pyg(value, "HeteroData"),
        lambda graph: {
            kind: store.to_dict() for kind, store in graph.node_items() + graph.edge_items()
        },
        _join_stores,
    ),
    Adapter(lambda value: isinstance(value, Mapping), dict, _join_mapping),
    Adapter(
        lambda value: isinstance(value, tuple) and hasattr(value, "_fields"),
        lambda value: value._asdict(),
        lambda value, fields: value._make(fields.values()),
        ".{}",
    ),
    Adapter(
        # A sequence of numbers is a leaf, and is cut as a vector is.
        lambda value: (
            isinstance(value, list | tuple) and not all(isinstance(item, SCALARS) for item in value)
        ),
        _split_sequence,
        _join_sequence,
    ),
    Adapter(
        lambda value: dataclasses.is_dataclass(value) and not isinstance(value, type),
        _split_dataclass,
        _join_dataclass,
        ".{}",
    ),
    Adapter(_holds_data, _attributes, _join_object, ".{}"),
]

ARGUMENTS = Adapter(lambda _: True, lambda values: dict(enumerate(values)), _join_sequence)
"""For the tuple of a model's arguments, which are never items however alike they are."""
