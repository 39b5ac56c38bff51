"""Finds the samples that hold the values which an operator has refused, without running a step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import FrameType

import numpy as np

from badbatch.batch.tree import Node, parse
from badbatch.bundle.record import Culprit
from badbatch.guards.table import BadArgument
from badbatch.integrations.offers import LoadedBatch
from badbatch.live.samples import holders, pipeline
from badbatch.live.samples.identifiers import in_base
from badbatch.live.samples.row_order import Array
from badbatch.live.samples.rows import samples_of

MAX_CULPRITS = 16


def of_refused(
    found: BadArgument, recent: Iterable[LoadedBatch], frames: Sequence[FrameType]
) -> list[Culprit]:
    """The first of them holds the first refused value."""
    if found.tensor is None or found.bad is None or found.tensor.is_floating_point():
        return []
    values, bad = found.tensor.detach().cpu().numpy(), found.bad.cpu().numpy()
    at, culprits = int(bad.argmax()), []
    first, batches = values.flat[at].item(), [*recent]
    if source := _leaf_behind(values, batches):
        loaded, leaf = source
        held = np.asarray(leaf.numbers())
        culprits = _in_rows(loaded, leaf, (held == first, np.isin(held, values[bad])), frames)
        if culprits and (index := _loader_index(loaded, culprits[0])) is not None:
            made_by = pipeline.maker_of(loaded, index, leaf.path, found.valid)
            culprits[0] = replace(culprits[0], made_by=made_by)
    is_named = culprits and (culprits[0].keys or culprits[0].made_by)
    ours = [each.dataset for each in batches]
    if frames and not is_named and (holder := holders.holder_of(values.ravel(), at, frames, ours)):
        own = culprits[0] if culprits else Culprit(None, {})
        culprits[:1] = [replace(own, keys=holder.keys, source=holder.source)]
    return [replace(each, value=first) for each in culprits[:1]] + culprits[1:]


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
    is_one = len({(id(x), np.asarray(leaf.numbers()).tobytes()) for x, leaf in best}) == 1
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
    return [Culprit(each.index, each.keys, each.mark) for each in known if each]


def _loader_index(loaded: LoadedBatch, culprit: Culprit) -> object | None:
    """Returns what the loader's own data set, which may be a `Subset`, takes for the sample."""
    if culprit.index is None or not hasattr(loaded.dataset, "__len__") or loaded.samples:
        return None
    return next((x for x in loaded.indices if in_base(loaded.dataset, x)[1] == culprit.index), None)
