"""Values that describe a dimension, and so must follow it when it is cut."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from badbatch.axes.tree import Node, Place
from badbatch.search.kept import Kept

Integers = np.ndarray[Any, np.dtype[np.int64]]
Kind = Literal["lengths", "positions", "offsets", "counts", "rows"]

_NAMES: dict[Kind, re.Pattern[str]] = {
    "lengths": re.compile(r"len(gth)?s?\b|len(gth)?s?_|num_|size|count", re.IGNORECASE),
    "offsets": re.compile(r"offset|ptr|cu_|split|start", re.IGNORECASE),
}


@dataclass(frozen=True)
class DependentField:
    """The leaf at `path` holds `kind` of the dimension `target`.

    `offsets` and `counts` divide a flat target among the leaf's own entries. `rows` is the
    converse: the leaf runs along a flat dimension, and names each item's row in the target.
    """

    kind: Kind
    path: str
    target: Place


def integers(node: Node) -> Integers | None:
    kind = str(getattr(node.value, "dtype", "int"))
    values = node.numbers() if "int" in kind else None
    if values is None or values.dtype.kind not in "iu" or not values.size:
        return None
    return values.astype(np.int64, copy=False)


def rewrite(kind: Kind, values: Integers, kept: Kept, size: int) -> Integers:
    """The values as they read once the target, of `size`, is cut to `kept`.

    One past the end stays past it by the same distance, and a negative one is unchanged, so a
    cut neither cures a bad value nor spoils a good one.
    """
    if kind == "counts":
        return np.diff(rewrite("offsets", np.cumsum(values), kept, size), prepend=0)
    ranks = np.searchsorted(indices_of(kept), values)
    if kind in ("positions", "rows"):
        ranks = np.minimum(ranks, len(kept) - 1)  # a dropped position gives way to a neighbour
    return np.where(values < 0, values, np.where(values >= size, values - size + len(kept), ranks))


def indices_of(kept: Kept) -> Integers:
    return np.concatenate([np.arange(*span) for span in kept.spans or [(0, 0)]])


def bounds(dependent: DependentField, values: Integers, flat_size: int, rows: int) -> Integers:
    """Where each row starts in the flat dimension, and where the last one ends."""
    if dependent.kind == "rows":
        return np.searchsorted(values, np.arange(rows + 1))
    if dependent.kind == "counts":
        return np.cumsum([0, *values])
    return values if len(values) > rows else np.append(values, flat_size)


def likely_dependents(root: Node, offenders: Collection[str]) -> list[DependentField]:
    """Ties that the values themselves show. A stale one often raises nothing, so no probe would."""
    leaves = [node for node in root.leaves() if node.shape and not isinstance(node.value, str)]
    # A vector describes its own record's tensors or those further out, never another item's.
    scopes: dict[Any, list[Node]] = {}
    for leaf in leaves:
        scopes.setdefault(leaf.within, []).append(leaf)
    dependents = []
    for leaf in leaves:
        values = integers(leaf) if len(leaf.shape) == 1 else None
        if values is None or values.min() < 0:
            continue
        others = [node for node in scopes[leaf.within] if node is not leaf]
        others.sort(key=lambda node: -_kinship(leaf.path, node.path))
        if dependent := next(_readings(leaf, values, others, leaf.path in offenders), None):
            dependents.append(dependent)
    return dependents


def possible_dependents(leaf: Node, target: Place, size: int) -> Iterator[DependentField]:
    """Ties that the values do not rule out, to try when a cut without them breaks the model."""
    values = integers(leaf)
    if values is None or leaf.path == target[0] or np.mean(values > size) > 0.5:
        return
    if not leaf.shape and not leaf.is_array:
        if values == size:  # any other plain number is an option
            yield DependentField("lengths", leaf.path, target)
        return
    # A position taken for a length points past the end, and is refuted. The converse would pass.
    kinds: list[Kind] = ["lengths", "positions"] if values.ndim <= 1 else ["positions", "lengths"]
    yield from (DependentField(kind, leaf.path, target) for kind in kinds)


def _readings(
    leaf: Node, values: Integers, others: list[Node], offends: bool
) -> Iterator[DependentField]:
    """What a vector may be, the best evidence first. `others` has its nearest kin first."""
    if values[0] == 0 and len(values) > 1 and np.diff(values).min() >= 0:
        yield from _ascending_readings(leaf, values, others)
    if not offends or _named("lengths", leaf):
        yield from _size_readings(leaf, values, others)


def _ascending_readings(
    leaf: Node, values: Integers, others: list[Node]
) -> Iterator[DependentField]:
    count, last, steps = len(values), int(values[-1]), np.diff(values)
    named = _named("offsets", leaf)
    flats = [node for node in others if node.shape[0] != count or named]
    if np.all(steps == 1) and not named:
        return  # more likely the rows' own numbers

    def offsets(slack: int) -> Iterator[DependentField]:
        fitting = (node for node in flats if last <= node.shape[0] <= last + slack)
        plausible = (node for node in fitting if steps.max() > 1 or integers(node) is not None)
        return (DependentField("offsets", leaf.path, (node.path, 0)) for node in plausible)

    yield from offsets(slack=0)
    if not named and count > last + 1 and any(node.shape[0] == count for node in others):
        yield from (
            DependentField("rows", leaf.path, (x.path, 0)) for x in others if x.shape[0] == last + 1
        )
    # Without a closing offset, the last row must be about as long as the others.
    if named or steps.max() > 1:
        yield from offsets(slack=4 * int(steps.max()) + 1)


def _size_readings(leaf: Node, values: Integers, others: list[Node]) -> Iterator[DependentField]:
    count, total, top = len(values), int(values.sum()), int(values.max())
    if count != total > top:
        yield from (
            DependentField("counts", leaf.path, (x.path, 0)) for x in others if x.shape[0] == total
        )
    padded = [
        (node, rows, dim)
        for node in others
        for rows, dim in ((0, 1), (1, 0), (0, len(node.shape) - 1))
        if rows != dim and len(node.shape) > 1 and node.shape[rows] == count
    ]
    for node, rows, dim in padded:
        if _padded_to(values, node, rows, dim):
            yield DependentField("lengths", leaf.path, (node.path, dim))
    if values.min() > 0 or _named("lengths", leaf):
        full = ((node.path, dim) for node, _, dim in padded if node.shape[dim] == top)
        yield from (DependentField("lengths", leaf.path, place) for place in full)


def _padded_to(lengths: Integers, node: Node, rows: int, dim: int) -> bool:
    """Whether each row holds one filler value from its length on, and not just before."""
    size = node.shape[dim]
    values = node.numbers() if np.mean(lengths > size) < 0.5 and lengths.min() < size else None
    if values is None or not values.size:
        return False
    lines = np.moveaxis(values, (rows, dim), (0, 1)).reshape(len(lengths), size, -1)[..., 0]
    past = np.arange(size) >= lengths[:, None]
    filler = lines[past][0]
    return bool(np.all(lines[past] == filler) and np.mean(lines[~past] != filler) > 0.5)


def _named(kind: Kind, leaf: Node) -> bool:
    return bool(_NAMES[kind].search(re.split(r"[.\[]", leaf.path)[-1]))


def _kinship(path: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(path, other, strict=False)) if a != b), 0)
