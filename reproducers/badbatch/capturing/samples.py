"""Ties the rows of a captured batch to the samples of the data set that they were loaded from.

The step's tensors are compared by value with the loaders' recent batches. So it makes no difference
how far a trainer reads ahead, and a tensor that the script has since changed is tied to nothing.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from badbatch.axes.tree import Node, Place, parse
from badbatch.bundle.record import RowSample, Samples
from badbatch.capturing.identifiers import identifiers, in_base
from badbatch.capturing.row_order import match_rows, row_places
from badbatch.hooks.loaders import LoadedBatch

Pairs = list[tuple[Node, Node]]  # a leaf of the step, and the equal leaf of a loader's batch


def samples_of(batch: Mapping[str, Any], recent: Iterable[LoadedBatch]) -> Samples | None:
    """Returns None unless exactly one recent batch is the source of `batch`."""
    root = parse(batch)
    matches = [(each, _equal_leaves(root, parse({"batch": each.value}))) for each in recent]
    most = max((len(pairs) for _, pairs in matches), default=0)
    best = [(each, pairs) for each, pairs in matches if len(pairs) == most > 0]
    if len({(id(each.dataset), repr(each.indices)) for each, _ in best}) != 1:
        return None
    loaded, pairs = best[-1]
    if isinstance(loaded.dataset, IterableDataset):
        return _of_stream(loaded, pairs, root)
    samples = [loaded.dataset[index] for index in loaded.indices]
    count = len(samples)
    if loaded.collate is default_collate:
        order: list[int | None] = list(range(count))
        places = dict(_places(pairs, root, count, None))
    else:
        order, fields = match_rows(loaded.value, [loaded.collate([each]) for each in samples])
        places = dict(_places(pairs, root, count, fields))

    def row_sample(number: int) -> RowSample:
        dataset, index = in_base(loaded.dataset, loaded.indices[number])
        return RowSample(index, identifiers(dataset, index, samples[number]))

    return Samples(tuple(None if n is None else row_sample(n) for n in order), places)


def _of_stream(loaded: LoadedBatch, pairs: Pairs, root: Node) -> Samples | None:
    """A stream cannot be read again, so only a collate function that keeps the order will do."""
    if loaded.collate is not default_collate or not pairs[0][1].shape:
        return None
    count = pairs[0][1].shape[0]  # the last batch may be short
    fields = loaded.value if isinstance(loaded.value, Mapping) else dict(enumerate(loaded.value))
    texts = {
        name: x for name, x in fields.items() if isinstance(x, list | tuple) and len(x) == count
    }
    rows = (
        RowSample(index, identifiers(None, index, {name: x[row] for name, x in texts.items()}))
        for row, index in enumerate(loaded.indices[:count])
    )
    return Samples(tuple(rows), dict(_places(pairs, root, count, None)), is_stream=True)


def _equal_leaves(step: Node, loaded: Node) -> Pairs:
    pairs = []
    for leaf in step.leaves():
        if (values := leaf.numbers()) is None or not values.size:
            continue
        alike = ((x, x.numbers()) for x in loaded.leaves() if x.shape == leaf.shape)
        equal = (x for x, v in alike if v is not None and np.array_equal(values, v, equal_nan=True))
        if twin := next(equal, None):
            pairs.append((leaf, twin))
    return pairs


def _places(
    pairs: Pairs, root: Node, rows: int, fields: set[tuple[str, int]] | None
) -> Iterator[tuple[str, Place]]:
    """Yields each leaf's path, and the dimension that counts its rows.

    `fields` are those of a custom collate function whose rows were found again. Without them, the
    batch is stacked along dimension 0.
    """
    for leaf, twin in pairs:
        dims = {dim for name, dim in fields or () if name in (twin.path, twin.pattern)}
        # A random field could not be compared. It runs as the others do.
        dims = dims or ({dim for _, dim in fields} if fields is not None else {0})
        for path, dim in row_places(leaf, root, rows):
            is_own = path == leaf.path
            in_same_item = twin.within and dict(leaf.within).get(path) == twin.within[-1][1]
            if (is_own and dim in dims) or (-1 in dims and in_same_item):
                yield leaf.path, (path, dim)
                break
