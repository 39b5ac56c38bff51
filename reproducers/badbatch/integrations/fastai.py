"""fastai, whose loader is no `DataLoader` of torch's."""

from collections.abc import Iterator
from typing import Any

from badbatch.integrations.offers import BatchSource, LoadedBatch


def _batches(loader: Any, values: Iterator[Any]) -> Iterator[LoadedBatch]:
    dataset, size = _Samples(loader), loader.bs if loader.indexed and loader.bs else 0
    for number, value in enumerate(values):
        # If it has skipped an item these are off, and then no row is found again.
        order = getattr(loader, "_DataLoader__idxs", None)
        indices = tuple(order[number * size : (number + 1) * size]) if size and order else ()
        yield LoadedBatch(value, dataset, dataset.collate, indices)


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


LOADERS = [BatchSource("fastai.data.load:DataLoader.__iter__", _batches)]
