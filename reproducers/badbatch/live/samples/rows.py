"""Finds the sample of the data set behind each row of a captured batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from badbatch.batch.tree import Node, Place, parse
from badbatch.bundle.record import RowSample, Samples
from badbatch.integrations.datasets import is_table
from badbatch.integrations.offers import LoadedBatch
from badbatch.live.samples import tokens
from badbatch.live.samples.identifiers import identifies, in_base, in_stream, keys_of
from badbatch.live.samples.marks import Mark, mark_of
from badbatch.live.samples.row_order import is_concatenated, match_rows, row_places
from badbatch.live.samples.ties import Pairs, source_of
from badbatch.live.scopes import at_hand


def samples_of(
    batch: Mapping[str, Any], recent: Iterable[LoadedBatch], frames: Sequence[FrameType]
) -> Samples | None:
    """Returns None unless exactly one recent batch is the source of `batch`."""
    root = parse(batch)
    if not (found := source_of(root, recent)):
        return None
    loaded, pairs = found
    if not loaded.indices:
        samples = _by_keys(loaded, pairs, root)
    elif isinstance(loaded.dataset, IterableDataset):
        samples = _of_stream(loaded, pairs, root)
    else:
        samples = _loaded_again(loaded, pairs, root, at_hand(frames, is_table))
    if samples and (ids := tokens.ids_among(pairs)) and (pieces := tokens.pieces(ids, frames)):
        return replace(samples, tokens=ids.path, pieces=pieces)
    return samples


def _loaded_again(loaded: LoadedBatch, pairs: Pairs, root: Node, tables: list[Any]) -> Samples:
    samples = [loaded.dataset[index] for index in loaded.indices]
    order: Sequence[int | None] = range(len(samples))
    places: dict[str, Place | None] = dict(_places(pairs, root, len(samples), None))
    if loaded.collate is not default_collate:
        singles = [loaded.collate([each]) for each in samples]
        if is_concatenated(loaded.value, singles):
            places = dict.fromkeys(leaf.path for leaf, _ in pairs)
        else:
            order, fields = match_rows(loaded.value, singles)
            places = dict(_places(pairs, root, len(samples), fields))

    def row_sample(number: int) -> RowSample:
        dataset, index = in_base(loaded.dataset, loaded.indices[number])
        keys = keys_of(samples[number], dataset, index, tables)
        return RowSample(index, keys, str(mark_of(samples[number], dataset, index)))

    return Samples(tuple(None if n is None else row_sample(n) for n in order), places)


def _by_keys(loaded: LoadedBatch, pairs: Pairs, root: Node) -> Samples | None:
    """Names each row by the paths and ids that it carries, where the indices are not known."""
    count = pairs[0][1].shape[0]
    keys = [keys_of(in_stream(loaded.value, row, count)) for row in range(count)]
    if not all(any(identifies(*item) for item in each.items()) for each in keys):
        return None
    rows = tuple(RowSample(None, each) for each in keys)
    return Samples(rows, dict(_places(pairs, root, count, None)), is_stream=True)


def _of_stream(loaded: LoadedBatch, pairs: Pairs, root: Node) -> Samples | None:
    """Takes the samples that the hook saw go by, since a stream cannot be read again."""
    count = len(loaded.indices)
    order: Sequence[int | None] = range(count)
    if loaded.samples is not None and loaded.collate is not default_collate:
        singles = [loaded.collate([each]) for each in loaded.samples]
        order, fields = match_rows(loaded.value, singles)
        places = _places(pairs, root, len(singles), fields)
    elif loaded.collate is default_collate:
        count = pairs[0][1].shape[0]  # the last batch may be short
        order, places = range(count), _places(pairs, root, count, None)
    else:
        return None

    def row_sample(number: int) -> RowSample:
        sample = (
            loaded.samples[number] if loaded.samples else in_stream(loaded.value, number, count)
        )
        mark = mark_of(sample) if loaded.samples else Mark("", "")
        return RowSample(loaded.indices[number], keys_of(sample), str(mark))

    return Samples(tuple(None if n is None else row_sample(n) for n in order), dict(places), True)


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
        dims |= {0} if dims == {-1} and not twin.within else set()  # stacked, beside a list
        for path, dim in row_places(leaf, root, rows):
            is_own = path == leaf.path
            in_same_item = twin.within and dict(leaf.within).get(path) == twin.within[-1][1]
            if (is_own and dim in dims) or (-1 in dims and in_same_item):
                yield leaf.path, (path, dim)
                break
