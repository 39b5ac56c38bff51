"""Splits each kind of container into its parts, and rebuilds it with the same type."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from badbatch.integrations import transformers
from badbatch.integrations.offers import Adapter, Parts, offered

SCALARS = (bool, int, float, complex, np.number, np.bool_, type(None))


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
    """Returns the adapter of a container, or None for a leaf."""
    if isinstance(value, (torch.Tensor, np.ndarray, str, bytes, *SCALARS)):
        return None
    return next((adapter for adapter in _ADAPTERS if adapter.matches(value)), None)


def _join_packed(packed: PackedSequence, rows: list[torch.Tensor]) -> PackedSequence:
    return pack_sequence(rows, enforce_sorted=packed.sorted_indices is None)


def _join_mapping(mapping: Any, fields: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(fields)
    joined = copy.copy(mapping)
    for name, held in _attributes(joined).items():
        if name in fields and held is mapping[name]:  # its items are its attributes too
            object.__setattr__(joined, name, fields[name])
        elif isinstance(held, dict):  # it may hold the items, and the original shares it
            object.__setattr__(joined, name, copy.copy(held))
    if isinstance(joined, UserDict):
        transformers.forget_encodings(joined)
    for key, value in fields.items():
        own, joined[key] = mapping[key], value
        if value is not own and mapping[key] is value:
            # The items lie deeper, and are still shared with what may be the user's live batch.
            mapping[key] = own
            joined = copy.deepcopy(mapping, {id(item): item for item in mapping.values()})
            joined.update(fields)
            break
    return joined


def _split_sequence(sequence: Any) -> Parts:
    """Returns items if all have one type, rank and dtype, as samples do, and otherwise fields.

    A `DataLoader`'s `[images, labels]` thus splits into two fields, and neither is dropped.
    """
    kinds = {(type(x), getattr(x, "ndim", None), getattr(x, "dtype", None)) for x in sequence}
    return list(sequence) if len(kinds) == 1 else dict(enumerate(sequence))


def _join_sequence(sequence: Any, parts: Parts) -> Any:
    return type(sequence)(parts.values() if isinstance(parts, dict) else parts)


def _split_dataclass(value: Any) -> Parts:
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}


def _join_dataclass(value: Any, fields: dict[str, Any]) -> Any:
    absent = value.__dataclass_fields__.keys() - fields.keys()
    if absent and not absent.isdisjoint(inspect.signature(value.__init__).parameters):
        return _join_object(value, fields)  # the constructor needs an `InitVar`, which is not kept
    # The constructor runs, to validate the fields and compute derived ones. The cut fields are
    # then set again, since `__post_init__` may have converted them a second time.
    return _join_object(value, {**_attributes(dataclasses.replace(value, **fields)), **fields})


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    names = [*getattr(value, "__dict__", ()), *(name for name in slots if name[:2] != "__")]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _holds_data(value: Any) -> bool:
    """Whether an object holds arrays, as a batch class does and a config or tokenizer does not."""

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


_ADAPTERS: list[Adapter] = [
    *offered("ADAPTERS"),
    Adapter(lambda value: isinstance(value, PackedSequence), unpack_sequence, _join_packed),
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
"""Splits the tuple of a model's arguments into fields, so that no argument is ever dropped."""
