"""Reports the batches of fastai's loader, which is no `DataLoader` of torch's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from badbatch.hooks.loaders import LoadedBatch
from badbatch.processes.when_imported import ImportHooks


@contextlib.contextmanager
def watching(on_batch: Callable[[LoadedBatch], None]) -> Iterator[None]:
    def wrapper(own_batches: Any) -> Any:
        @functools.wraps(own_batches)
        def batches(loader: Any) -> Iterator[Any]:
            dataset = _Samples(loader)
            for number, value in enumerate(own_batches(loader)):
                if loader.indexed and loader.bs:
                    # If it has skipped an item these are off, and then no row is found again.
                    order = getattr(loader, "_DataLoader__idxs", [])
                    indices = tuple(order[number * loader.bs : (number + 1) * loader.bs])
                    on_batch(LoadedBatch(value, dataset, dataset.collate, indices))
                yield value

        return batches

    with contextlib.closing(ImportHooks()) as hooks:
        hooks.wrap("fastai.data.load:DataLoader.__iter__", wrapper)
        yield


class _Samples:
    """The loader's data set as torch would have it. `items` names each sample's file or row."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        items: Any = getattr(loader.dataset, "items", ())
        if hasattr(items, "iloc"):  # a split keeps the labels of the whole DataFrame
            self.items = items.index.to_frame(name="index") if items.index.nlevels == 1 else None
        else:
            self.items = list(items) if hasattr(items, "__len__") else None

    def __len__(self) -> int:
        return int(self._loader.n)

    def __getitem__(self, index: int) -> Any:
        return self._loader.do_item(index)

    def collate(self, samples: list[Any]) -> Any:
        return self._loader.after_batch(self._loader.do_batch(samples))
