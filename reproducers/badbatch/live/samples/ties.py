"""Ties the tensors of a step to the batch of a loader, by comparing their values.

So it makes no difference how far a trainer reads ahead, or that the batch was moved to a GPU. A
tensor that the script has since changed is tied to nothing.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from badbatch.batch.tree import Node, parse
from badbatch.integrations.offers import LoadedBatch

Pairs = list[tuple[Node, Node]]  # a leaf of the step, and the equal leaf of a loader's batch


def source_of(root: Node, recent: Iterable[LoadedBatch]) -> tuple[LoadedBatch, Pairs] | None:
    """Returns None unless exactly one recent batch is the source of the step's batch."""
    matches = [(each, equal_leaves(root, parse({"batch": each.value}))) for each in recent]
    most = max((len(pairs) for _, pairs in matches), default=0)
    best = [(each, pairs) for each, pairs in matches if len(pairs) == most > 0]
    is_unique = len({identity(each) for each, _ in best}) == 1
    return best[-1] if is_unique else None


def identity(loaded: LoadedBatch) -> tuple[int, str]:
    """Is equal for a batch that a later epoch loads again."""
    return id(loaded.dataset), repr(loaded.indices or id(loaded))


def untied_leaves(batch: Mapping[str, Any], recent: Iterable[LoadedBatch]) -> float:
    """Counts the arrays of a batch that no loader made. Infinite if a loader made none of them."""
    root = parse(batch)
    if not (found := source_of(root, recent)):
        return math.inf
    tied = {leaf.path for leaf, _ in found[1]}
    return sum(leaf.is_array and leaf.path not in tied for leaf in root.leaves())


def equal_leaves(step: Node, loaded: Node) -> Pairs:
    pairs = []
    for leaf in step.leaves():
        alike = [each for each in loaded.leaves() if _squeezed(each) == _squeezed(leaf) != ()]
        if alike and (values := leaf.numbers()) is not None and values.size:
            twins = ((each, each.numbers()) for each in alike)
            flat = values.ravel()
            equal = (x for x, v in twins if v is not None and np.array_equal(flat, v.ravel(), True))
            if twin := next(equal, None):
                pairs.append((leaf, twin))
    return pairs


def _squeezed(leaf: Node) -> tuple[int, ...]:
    """Returns the shape without a last dimension of 1, which a script may add to labels or drop."""
    return leaf.shape[:-1] if len(leaf.shape) > 1 and leaf.shape[-1] == 1 else leaf.shape
