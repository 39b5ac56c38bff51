"""Finds what a user knows a sample by: its index in their data set, and its paths and ids."""

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Subset

from badbatch.integrations.datasets import all_columns, is_table
from badbatch.integrations.pandas import is_frame
from badbatch.live.scopes import attributes_of

MAX_KEYS = 6
MAX_LENGTH = 200

_ID_NAME = re.compile(r"(?i)(.*_)?(id|uid|guid|idx|index|key)_*")
_PATH = re.compile(r"\S*[/\\].*|.*\.\w{2,5}")


def in_base(dataset: Any, index: Any) -> tuple[Any, int]:
    """Returns the data set under any `Subset`, as `random_split` makes, and the index into it."""
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset, operator.index(index)


def in_stream(batch: Any, row: int, rows: int) -> dict[Any, Any]:
    """Returns one row of the texts in a batch, for a sample that cannot be loaded again."""
    fields = batch.items() if isinstance(batch, Mapping) else _in_sample(batch)
    return {name: x[row] for name, x in fields if isinstance(x, list | tuple) and len(x) == rows}


def keys_of(
    sample: Any, dataset: Any = None, index: int = 0, tables: Sequence[Any] = ()
) -> dict[str, str | int]:
    """Returns a sample's text and ids, and the file names that its data set lists for `index`.

    `tables` are Hugging Face data sets, which may still have columns that `dataset` has lost.
    """
    found: dict[str, str | int] = {}
    columns = all_columns(dataset, index, tables) if is_table(dataset) else ()
    for name, value in (*_in_sample(sample), *_in_dataset(dataset, index), *columns):
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        is_id = type(value) is int and _ID_NAME.fullmatch(name)
        if (is_id or (isinstance(value, str) and value)) and value not in found.values():
            found[name] = value[:MAX_LENGTH] if isinstance(value, str) else value
    by_use = sorted(found.items(), key=lambda item: not identifies(*item))
    return dict(by_use[:MAX_KEYS])


def identifies(name: str, value: Any) -> bool:
    return bool(_ID_NAME.fullmatch(name) or (isinstance(value, str) and _PATH.fullmatch(value)))


def _in_sample(sample: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(sample, Mapping):
        yield from ((str(name), value) for name, value in sample.items())
    elif isinstance(sample, list | tuple):
        yield from zip(
            getattr(sample, "_fields", map(str, range(len(sample)))), sample, strict=False
        )
    else:
        yield from attributes_of(sample).items()


def _in_dataset(dataset: Any, index: int) -> Iterator[tuple[str, Any]]:
    """Yields the entry of each list of files that has one for each sample, as `ImageFolder` has.

    A DataFrame with a row for each sample gives its files and its ids.
    """
    size = len(dataset) if hasattr(dataset, "__len__") else None
    for name, entries in attributes_of(dataset).items():
        if isinstance(entries, list) and len(entries) == size:
            entry = entries[index]
            entry = entry[0] if isinstance(entry, list | tuple) and entry else entry
            for key, value in entry.items() if isinstance(entry, dict) else [(name, entry)]:
                if isinstance(value, str | os.PathLike) and _PATH.fullmatch(str(value)):
                    yield str(key), value
        elif is_frame(entries) and len(entries) == size:
            (row,) = entries.iloc[[index]].to_dict("records")
            yield from ((str(key), x) for key, x in row.items() if identifies(str(key), x))
