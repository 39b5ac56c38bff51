"""Finds the samples that hold the values which an operator has refused, without running a step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from badbatch.batch.array import Array
from badbatch.batch.tree import Node, parse
from badbatch.bundle.record import Culprit
from badbatch.integrations.offers import LoadedBatch
from badbatch.live.samples import holders, pipeline
from badbatch.live.samples.identifiers import in_base
from badbatch.live.samples.rows import samples_of
from badbatch.live.samples.ties import identity, source_of

MAX_CULPRITS = 16


class RefusedValues:
    """The integers that an operator has refused, and the loader's batch that holds them."""

    def __init__(
        self, tensor: Tensor, bad: Tensor, recent: Iterable[LoadedBatch], inputs: Any
    ) -> None:
        """`inputs` are the step's. Its own batch comes first, since labels are often alike."""
        self._values, self._bad = tensor.detach().cpu().numpy(), bad.cpu().numpy()
        self._at, self._recent = int(self._bad.argmax()), [*recent]
        self._first = self._values.flat[self._at].item()
        own = source_of(parse({"inputs": inputs}), self._recent)
        in_own = _leaf_behind(self._values, [own[0]]) if own else None
        self._source = in_own or _leaf_behind(self._values, self._recent)

    def culprits(self, frames: Sequence[FrameType]) -> list[Culprit]:
        """Returns their samples. The first of those holds the first refused value."""
        if not self._source:
            return []
        held = np.asarray(self._source[1].numbers())
        marks = held == self._first, np.isin(held, self._values[self._bad])
        found = _in_rows(*self._source, marks, frames)
        return [replace(each, value=self._first) for each in found[:1]] + found[1:]

    def with_origin(
        self, culprit: Culprit | None, valid: tuple[float, float], frames: Sequence[FrameType]
    ) -> Culprit | None:
        """Adds the line that made the first value, or the place that stores it. It can be slow."""
        if culprit and self._source:
            loaded, leaf = self._source
            if (index := _loader_index(loaded, culprit)) is not None:
                made_by = pipeline.maker_of(loaded, index, leaf.path, valid)
                culprit = replace(culprit, made_by=made_by)
        if culprit and (culprit.keys or culprit.made_by):
            return culprit
        if not (holder := holders.holder_of(self._values.ravel(), self._at, frames, self._recent)):
            return culprit
        own = culprit or Culprit(None, {}, value=self._first)
        return replace(own, keys=holder.keys, source=holder.source)


def of_non_finite(
    batch: Mapping[str, Any],
    bad_rows: Array | None,
    recent: Iterable[LoadedBatch],
    frames: Sequence[FrameType],
) -> tuple[list[Culprit], list[int]]:
    """Returns the samples of a step that hold NaN or infinity; or else the indices of them all.

    `bad_rows` marks the rows of the model's output that do, in case no sample does.
    """
    batches = [*recent]
    if not (source := source_of(parse(batch), batches)):
        return [], []
    loaded, pairs = source
    others = [_not_finite(each) for each in batches if each is not loaded]
    for leaf, marks in _not_finite(loaded).values():
        is_usual = sum(leaf.path in each for each in others) > len(others) / 2  # as in a mask
        if not is_usual and (found := _in_rows(loaded, leaf, [marks], frames)):
            return found, []
    tied = pairs[0][1]
    rows = tied.shape[:1] if loaded.collate is default_collate else None
    if bad_rows is not None and bad_rows.shape == rows and bad_rows.any() and not bad_rows.all():
        return _in_rows(loaded, tied, [bad_rows], frames), []
    return [], [in_base(loaded.dataset, each)[1] for each in loaded.indices]


def _not_finite(loaded: LoadedBatch) -> dict[str, tuple[Node, Array]]:
    numbers = ((x, x.numbers()) for x in parse({"batch": loaded.value}).leaves() if x.is_array)
    marked = ((x, ~np.isfinite(values)) for x, values in numbers if values is not None)
    return {leaf.path: (leaf, marks) for leaf, marks in marked if marks.any()}


def _leaf_behind(values: Array, recent: list[LoadedBatch]) -> tuple[LoadedBatch, Node] | None:
    """Returns the one leaf of a recent batch that holds all of these values, each as often.

    So the script may have sliced or reshaped it. Equal leaves of a batch count as one.
    """
    distinct, counts = np.unique(values, return_counts=True)

    def holding(loaded: LoadedBatch) -> Iterator[Node]:
        for leaf in parse({"batch": loaded.value}).leaves():
            if leaf.is_array and (own := leaf.numbers()) is not None and own.size >= values.size:
                ordered = np.sort(own, axis=None)
                has = ordered.searchsorted(distinct, "right") - ordered.searchsorted(distinct)
                yield from [leaf] if (has >= counts).all() else []

    found = [(each, leaf) for each in recent for leaf in holding(each)]
    exact = [x for x in found if np.array_equal(np.asarray(x[1].numbers()).ravel(), values.ravel())]
    best = exact or found
    is_one = len({(identity(x), np.asarray(leaf.numbers()).tobytes()) for x, leaf in best}) == 1
    return best[0] if is_one else None


def _in_rows(
    loaded: LoadedBatch, leaf: Node, marks: Sequence[Array], frames: Sequence[FrameType]
) -> list[Culprit]:
    """Returns the samples in whose rows the leaf is marked, by the first of `marks` first."""
    samples = samples_of({"batch": loaded.value}, [loaded], frames)
    if not samples or (place := samples.places.get(leaf.path)) is None:
        return []
    if place[0] == leaf.path:
        rows = [row for each in marks for row in np.unique(each.nonzero()[place[1]]).tolist()]
    else:
        rows = [dict(leaf.within)[place[0]]]
    known = (samples.rows[row] for row in [*dict.fromkeys(rows)][:MAX_CULPRITS])
    return [Culprit(x.index, x.keys, x.mark, is_of_stream=samples.is_stream) for x in known if x]


def _loader_index(loaded: LoadedBatch, culprit: Culprit) -> object | None:
    """Returns what the loader's own data set, which may be a `Subset`, takes for the sample."""
    if culprit.index is None or not hasattr(loaded.dataset, "__len__") or loaded.samples:
        return None
    return next((x for x in loaded.indices if in_base(loaded.dataset, x)[1] == culprit.index), None)
