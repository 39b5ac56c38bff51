"""Reports each batch that a loader yields, with the indices that it was made from."""

import contextlib
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

from badbatch.integrations.offers import BatchSource, LoadedBatch, offered
from badbatch.processes.patching import Wrapper, around, wrapped
from badbatch.processes.when_imported import ImportHooks


@contextlib.contextmanager
def watching(on_batch: Callable[[LoadedBatch], None]) -> Iterator[None]:
    """Calls `on_batch` for each batch, with its indices where those are known for certain."""
    # Workers are sent indices ahead of time, and their batches come back in the same order.
    sent: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()

    def on_reset(reset: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
        reset(iterator, *args, **kwargs)
        if _keeps_order(iterator):
            sent[iterator] = deque()

    def on_next_index(next_index: Any, iterator: Any) -> Any:
        indices = next_index(iterator)
        kept = tuple(indices) if isinstance(indices, (list, tuple)) else None  # it may be refilled
        if not iterator._num_workers:
            sent[iterator] = deque([kept])
        elif iterator in sent:
            sent[iterator].append(kept)
        return indices

    def on_next(next_batch: Any, iterator: Any) -> Any:
        try:
            with _collated_samples(iterator) as samples:
                value = next_batch(iterator)
        except BaseException:
            if iterator._num_workers:  # after a timeout, the batch is still to come
                sent.pop(iterator, None)
            raise
        indices = sent[iterator].popleft() if sent.get(iterator) else None
        if indices and iterator._auto_collation:
            if isinstance(iterator._dataset, IterableDataset):
                first = (iterator._num_yielded - 1) * len(indices)
                indices = tuple(range(first, first + len(samples or indices)))
            dataset, collate = iterator._dataset, iterator._collate_fn
            on_batch(LoadedBatch(value, dataset, collate, indices, samples or None))
        elif iterator._auto_collation:
            on_batch(LoadedBatch(value, iterator._dataset, iterator._collate_fn, ()))
        return value

    with (
        wrapped(LoaderIterator, "_reset", around(on_reset)),
        wrapped(LoaderIterator, "_next_index", around(on_next_index)),
        wrapped(LoaderIterator, "__next__", around(on_next)),
        contextlib.closing(ImportHooks()) as libraries,
    ):
        for source in offered("LOADERS"):
            libraries.wrap(source.iterator, _reporting(source, on_batch))
        yield


def raised(error: BaseException) -> bool:
    """Returns whether the error came out of a loader."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == LoaderIterator.__module__ for frame in frames)


def lost_a_worker(error: BaseException) -> bool:
    """Returns whether a worker has died. Torch says so wherever the script happens to be."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


def _reporting(source: BatchSource, on_batch: Callable[[LoadedBatch], None]) -> Wrapper:
    def batches(own: Any, loader: Any) -> Iterator[Any]:
        for batch in source.batches(loader, own(loader)):
            if batch.indices:
                on_batch(batch)
            yield batch.value

    return around(batches)


@contextlib.contextmanager
def _collated_samples(iterator: Any) -> Iterator[list[Any]]:
    """Collects the samples of a stream's next batch, since they cannot be loaded again."""
    samples: list[Any] = []
    fetcher = getattr(iterator, "_dataset_fetcher", None)  # workers have their own
    if not (fetcher and isinstance(iterator._dataset, IterableDataset) and fetcher.auto_collation):
        yield samples
        return
    collate = fetcher.collate_fn

    def noting(given: list[Any]) -> Any:
        samples.extend(given)
        return collate(given)

    with wrapped(fetcher, "collate_fn", lambda _: noting):
        yield samples


def _keeps_order(iterator: Any) -> bool:
    """Returns whether batches come in the order of their indices, so that those are known."""
    # Several workers each read a stream of their own, and `in_order=False` takes the fastest.
    has_streams = isinstance(iterator._dataset, IterableDataset) and iterator._num_workers > 1
    return getattr(iterator, "_in_order", True) and not has_streams
