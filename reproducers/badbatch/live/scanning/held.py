"""Finds the data sets that a script holds, so that none is left out of a scan unnoticed."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, Dataset

from badbatch.hooks.feeding import Loader
from badbatch.hooks.sites import callers
from badbatch.integrations.datasets import content, is_table
from badbatch.live.scanning.ledger import DatasetKind, Ledger
from badbatch.live.scopes import at_hand, attributes_of, parts_of

MAX_DEPTH = 4  # of data sets that wrap others


class HeldData:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._earlier = ledger, ledger.held
        self._unopened = weakref.WeakSet[Loader]()
        self._loaded: dict[int, Any] = {}  # the data sets that have a loader
        self._bare: dict[int, Any] = {}
        self._has_looked = False

    def note_made(self, loader: Loader) -> None:
        self._unopened.add(loader)
        if self._has_looked:
            self._loaded[id(loader.dataset)] = loader.dataset
            self._count()

    def note_opened(self, loader: Loader) -> None:
        self._unopened.discard(loader)

    def look_around(self, fed: Any = None) -> None:
        """Adds what the script's variables hold now. `fed` is a data set that has fed a model.

        The first look comes with the first step. What the script had dropped by then, such as the
        data that it took a mean of, is no part of its training.
        """
        self._has_looked = True
        frames = callers()
        found = [x for value in at_hand(frames, _may_hold_data) for x in parts_of(_plain(value))]
        loaders = [*self._unopened, *(x for x in found if issubclass(type(x), DataLoader))]
        loaded = [each.dataset for each in loaders] + ([] if fed is None else [fed])
        self._loaded |= {id(each): each for each in loaded}
        self._bare |= {id(each): each for each in found if _is_dataset(each)}
        self._count()

    def _count(self) -> None:
        everything = self._loaded | self._bare
        wrapped = {id(x): x for each in everything.values() for x in _within(each, MAX_DEPTH)}
        read = {kind_of(x) for x in (*self._loaded.values(), *wrapped.values()) if not is_table(x)}
        tables = [each for each in self._loaded.values() if is_table(each)]
        columns = min(({*each.column_names} for each in tables), key=len, default=None)
        kinds: dict[object, DatasetKind] = {}
        for key, dataset in everything.items():
            name, size = kind = kind_of(dataset)
            if key in wrapped or size == 0:
                continue
            if is_table(dataset):  # each `map` makes a new one, and only the last can feed a model
                if columns and columns.issubset(dataset.column_names):
                    kinds[content(dataset, columns)] = kind
            elif key in self._loaded or not any(x != name and n == size for x, n in read):
                kinds[key] = kind  # and not the raw form of one that has a loader
        self._ledger.held = self._earlier | Counter(kinds.values())


def kind_of(dataset: Any) -> DatasetKind:
    with contextlib.suppress(TypeError, NotImplementedError):  # a wrapper of a stream
        if isinstance(dataset, Sized):
            return type(dataset).__name__, len(dataset)
    return type(dataset).__name__, None


def _is_dataset(value: Any) -> bool:
    return issubclass(type(value), Dataset) or is_table(value)


def _may_hold_data(value: Any) -> bool:
    return _is_dataset(value) or issubclass(type(value), DataLoader | list | tuple | dict)


def _plain(value: Any) -> Any:
    """Keeps a data set that is also a list or a dict from being taken apart."""
    return [value] if _is_dataset(value) else value


def _within(dataset: Any, depth: int) -> Iterator[Any]:
    for value in attributes_of(dataset).values() if depth else ():
        for part in value if type(value) in (list, tuple) and _wraps(value) else parts_of(value):
            part = part.dataset if isinstance(part, DataLoader) else part
            if _is_dataset(part) or part is getattr(dataset, "dataset", None):
                yield part
                yield from _within(part, depth - 1)


def _wraps(values: Any) -> bool:
    return bool(values) and _is_dataset(values[0])
