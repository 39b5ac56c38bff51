"""Reports each batch that a `DataLoader` yields, with the indices that it was made from."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

from badbatch.hooks.redirect import replaced


@dataclass(frozen=True, eq=False)
class LoadedBatch:
    value: Any
    dataset: Any
    collate: Callable[[list[Any]], Any]
    indices: tuple[Any, ...]  # for an iterable data set, the positions in its stream


@contextlib.contextmanager
def watching(on_batch: Callable[[LoadedBatch], None]) -> Iterator[None]:
    """Calls `on_batch` for each batch whose indices are known for certain."""
    reset, next_index = LoaderIterator._reset, LoaderIterator._next_index
    next_batch = LoaderIterator.__next__
    # Workers are sent indices ahead of time, and their batches come back in the same order.
    sent: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()

    def on_reset(iterator: Any, *args: Any, **kwargs: Any) -> None:
        reset(iterator, *args, **kwargs)
        if _keeps_order(iterator):
            sent[iterator] = deque()

    def on_next_index(iterator: Any) -> Any:
        indices = next_index(iterator)
        if not iterator._num_workers:
            sent[iterator] = deque()
        if iterator in sent:
            # A sampler may fill the same list again.
            sent[iterator].append(tuple(indices) if isinstance(indices, list | tuple) else None)
        return indices

    def on_next(iterator: Any) -> Any:
        try:
            value = next_batch(iterator)
        except BaseException:
            if iterator._num_workers:  # after a timeout, the batch is still to come
                sent.pop(iterator, None)
            raise
        indices = sent[iterator].popleft() if sent.get(iterator) else None
        if indices and iterator._auto_collation:
            if isinstance(iterator._dataset, IterableDataset):
                first = (iterator._num_yielded - 1) * len(indices)
                indices = tuple(range(first, first + len(indices)))
            on_batch(LoadedBatch(value, iterator._dataset, iterator._collate_fn, indices))
        return value

    hooks = {"_reset": on_reset, "_next_index": on_next_index, "__next__": on_next}
    with replaced((LoaderIterator, name, hook) for name, hook in hooks.items()):
        yield


def _keeps_order(iterator: Any) -> bool:
    """Several workers each read a stream of their own, and `in_order=False` takes the fastest."""
    has_streams = isinstance(iterator._dataset, IterableDataset) and iterator._num_workers > 1
    return getattr(iterator, "_in_order", True) and not has_streams
