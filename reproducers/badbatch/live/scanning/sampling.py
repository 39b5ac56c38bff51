"""Finds out what a loader would draw, and in which batches."""

import itertools
import math
import operator
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils import data

from badbatch.hooks import feeding
from badbatch.hooks.feeding import Loader
from badbatch.live.samples.identifiers import in_base
from badbatch.live.scanning.ledger import DatasetKey, Ledger, LoaderLoop, State
from badbatch.live.scanning.plans import chunks

# These draw from the whole data set, though one epoch on one rank may miss a part of it.
_COVERING = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


def new_loop(key: DatasetKey, loader: Loader) -> LoaderLoop:
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
    return LoaderLoop(key, is_stream, int(size))


def own_order(loader: Loader, loop: LoaderLoop) -> list[Sequence[int]]:
    """Returns batches as the loader would make them, so that they mix their samples as usual.

    The first call for a loop also notes their sizes. Raises `TypeError` if the sampler yields
    anything but positions.
    """
    size = len(loader.dataset)  # type: ignore[arg-type]
    batches, sampler = loader.batch_sampler, loader.sampler
    if batches is not None and type(batches) is not data.BatchSampler:
        order: list[Sequence[int]] = [array("q", x) for x in _one_epoch(iter(batches), size)]
        sizes = {len(each) for each in order[:-1] or order if each}
        usual, last = min(sizes, default=1), len(order[-1]) if order else 0
        has_own_sizes = len(sizes) > 1
    else:
        sampler = getattr(batches, "sampler", sampler)
        drawn = array("q", map(operator.index, itertools.islice(sampler, size)))
        if isinstance(sampler, _COVERING):
            weights = getattr(sampler, "weights", None)
            drawn.extend(range(size) if weights is None else weights.nonzero().flatten().tolist())
        usual, has_own_sizes, order = loop.batch_size, False, [drawn]
        keeps_last = hasattr(sampler, "__len__") and not getattr(batches, "drop_last", True)
        last = len(sampler) % usual if keeps_last else 0  # type: ignore[arg-type]
    if not loop.is_counted:
        loop.batch_size, loop.has_own_sizes = usual, has_own_sizes
        loop.short_size = last if last < usual and not has_own_sizes else 0
    return order


def own_length(loader: Loader, loop: LoaderLoop) -> float:
    """Returns the batches in one of the loader's epochs: infinity if it has no end, or none yet."""
    try:
        return feeding.own_length(loader)
    except TypeError:
        if loop.is_stream:
            return math.inf
    size = len(loader.dataset)  # type: ignore[arg-type]
    batches = loader.batch_sampler or chunks(loader.sampler, 1)
    sizes = [*map(len, _one_epoch(iter(batches), size))]
    return math.inf if sum(sizes) > 2 * size else len(sizes)


def count(order: list[Sequence[int]], loader: Loader, loop: LoaderLoop, ledger: Ledger) -> None:
    """Marks the samples that the loader draws as pending. It may draw others in each epoch."""
    dataset: Any = loader.dataset
    size, base = len(dataset), in_base(dataset, 0)[0] if len(dataset) else dataset
    states = loop.states or bytearray(size)
    drawn = ledger.drawn.setdefault((type(base).__name__, len(base)), bytearray(len(base)))
    marks, is_drawn = np.frombuffer(states, np.uint8), np.zeros(len(states), bool)
    for positions in order:
        is_drawn[positions] = True
    new = np.flatnonzero(is_drawn & (marks == State.OUTSIDE))
    own = new if base is dataset else [in_base(dataset, x)[1] for x in new.tolist()]
    np.frombuffer(drawn, bool)[own] = True
    marks[new[ledger.is_mine(new, size, loop)]] = State.PENDING
    loop.states, loop.is_counted = states, True


def _one_epoch(batches: Iterator[Sequence[int]], size: int) -> Iterator[Sequence[int]]:
    """Cuts off a sampler that has no end, once it has drawn more than twice the data set."""
    drawn = 0
    while drawn <= 2 * size and (batch := next(batches, None)) is not None:
        drawn += len(batch) or 1
        yield batch
