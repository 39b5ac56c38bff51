"""Gives a sample a mark, by which it is found again after it has moved in its data set.

A mark is two digests, so a test that holds one shows none of the data.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from badbatch.live.samples.identifiers import identifies, keys_of
from badbatch.live.scopes import attributes_of

MAX_DEPTH = 6
_DIGITS = 16


class Mark(NamedTuple):
    keys: str  # of its paths and ids, which stay when it is mended or augmented; or ""
    content: str  # of all that it holds; or "", if a part cannot be read

    def __str__(self) -> str:
        return f"{self.keys}:{self.content}"

    @classmethod
    def parse(cls, text: str) -> "Mark":
        keys, _, content = text.partition(":")
        return cls(keys, content)


def mark_of(sample: Any, dataset: Any = None, index: int = 0) -> Mark:
    keys = keys_of(sample, dataset, index)
    # A number is too often a class, a user or the position itself.
    names = {name: x for name, x in keys.items() if isinstance(x, str) and identifies(name, x)}
    try:
        content = _digest(sample)
    except (TypeError, RuntimeError):
        content = ""
    return Mark(_digest(names) if names else "", content)


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value, MAX_DEPTH):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()[:_DIGITS]


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    """Yields all that a value holds. Raises `TypeError` for what has no known form."""
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        yield repr(value).encode()
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype != object:
        yield f"{array.dtype} {array.shape}".encode()
        yield array.tobytes()
    elif depth and isinstance(value, Mapping | list | tuple):
        yield str(len(value)).encode()
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(part, depth - 1)
    elif depth and (attributes := attributes_of(value)):
        yield from _parts(attributes, depth - 1)
    else:
        raise TypeError(type(value))
