"""Finds what a user knows a sample by: its index in their data set, and its paths, names and ids."""

import operator
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Subset

MAX_KEYS = 6
MAX_LENGTH = 200

_ID_NAME = re.compile(r"(?i)(.*_)?(id|uid|guid|idx|index|key)")
_PATH = re.compile(r"\S*[/\\].*|.*\.\w{2,5}")


def in_base(dataset: Any, index: Any) -> tuple[Any, int]:
    """Returns the data set under any `Subset`, as `random_split` makes, and the index into it."""
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset, operator.index(index)


def identifiers(dataset: Any, index: int, sample: Any) -> dict[str, str | int]:
    """Returns the sample's text and ids, and the file names that the data set lists for it."""
    found: dict[str, str | int] = {}
    for name, value in (*_in_sample(sample), *_in_dataset(dataset, index)):
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        is_id = type(value) is int and _ID_NAME.fullmatch(name)
        if (is_id or (isinstance(value, str) and value)) and value not in found.values():
            found[name] = value[:MAX_LENGTH] if isinstance(value, str) else value
    by_use = sorted(found.items(), key=lambda item: not _identifies(*item))
    return dict(by_use[:MAX_KEYS])


def _identifies(name: str, value: str | int) -> bool:
    return bool(_ID_NAME.fullmatch(name) or _PATH.fullmatch(str(value)))


def _in_sample(sample: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(sample, Mapping):
        yield from ((str(name), value) for name, value in sample.items())
    elif isinstance(sample, list | tuple):
        yield from zip(
            getattr(sample, "_fields", map(str, range(len(sample)))), sample, strict=False
        )
    else:
        yield from getattr(sample, "__dict__", {}).items()


def _in_dataset(dataset: Any, index: int) -> Iterator[tuple[str, Any]]:
    """Yields the entry of each list of files that has one for each sample, as `ImageFolder` has."""
    for name, entries in getattr(dataset, "__dict__", {}).items():
        if (
            isinstance(entries, list)
            and hasattr(dataset, "__len__")
            and len(entries) == len(dataset)
        ):
            entry = entries[index]
            entry = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(entry, str | os.PathLike) and _PATH.fullmatch(str(entry)):
                yield name, entry
