"""Lets a scan choose the batches that each `DataLoader` yields."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from badbatch.hooks.sites import is_users
from badbatch.processes.patching import around, wrapped

Loader = DataLoader[Any]

own_batches, own_length = DataLoader.__iter__, DataLoader.__len__


@contextlib.contextmanager
def replacing_batches(
    on_made: Callable[[Loader], None],
    batches: Callable[[Loader], Iterator[Any]],
    length: Callable[[Loader, int], int],
) -> Iterator[None]:
    """Has each loader yield `batches`.

    A framework plans its epoch by the loader's length, so it is told `length`. The user's own code
    is told the real one.
    """

    def made(make: Any, loader: Loader, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        on_made(loader)

    def measured(loader: Loader) -> int:
        real = own_length(loader)
        return real if is_users(sys._getframe(1).f_code.co_filename) else length(loader, real)

    def iterator(own_iterator: Any, loader: Loader) -> Any:
        """Serves a subclass that keeps an iterator of its own, which it gets without `__iter__`."""
        is_of_torch = sys._getframe(2).f_code is own_batches.__code__
        return own_iterator(loader) if is_of_torch else _SizedIterator(batches(loader), loader)

    with (
        wrapped(DataLoader, "_get_iterator", around(iterator)),
        wrapped(DataLoader, "__init__", around(made)),  # it keeps the signature, for Lightning
        wrapped(DataLoader, "__iter__", lambda _: lambda own: _SizedIterator(batches(own), own)),
        wrapped(DataLoader, "__len__", lambda _: measured),
    ):
        yield


def load(
    loader: Loader, batches: Iterable[list[int]], most_workers: int = 1 << 20
) -> Callable[[], Any]:
    """Returns a function that loads the next batch, with the loader's workers and collate function.

    It goes on after a batch that raises.
    """
    twin: Loader = object.__new__(type(loader))
    if loader.batch_sampler is None:
        order: dict[str, Any] = {"sampler": (batch[0] for batch in batches)}
    else:
        order = {"batch_sampler": batches}
    vars(twin).update(vars(loader), **order, persistent_workers=False, in_order=True)
    vars(twin)["num_workers"] = min(loader.num_workers, most_workers)
    iterator = own_batches(twin)
    # For a cheap data set, what `__next__` does for the profiler is a tenth of the time.
    is_plain = type(iterator) is _SingleProcessDataLoaderIter
    return iterator._next_data if is_plain else iterator.__next__


@contextlib.contextmanager
def building_datasets_within(block: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Runs the constructor of each data set class that is defined from now on in such a block."""

    def on_subclass(kind: type, **keywords: Any) -> None:
        super(Dataset, kind).__init_subclass__(**keywords)  # type: ignore[misc]
        if own := vars(kind).get("__init__"):

            @functools.wraps(own)
            def build(*args: Any, **kwargs: Any) -> None:
                with block():
                    own(*args, **kwargs)

            kind.__init__ = build  # type: ignore[misc]

    Dataset.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment, arg-type]
    try:
        yield
    finally:
        del Dataset.__init_subclass__


class _SizedIterator:
    """Has a length, as a loader's own iterator does."""

    def __init__(self, batches: Iterator[Any], loader: Loader) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> "_SizedIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)
