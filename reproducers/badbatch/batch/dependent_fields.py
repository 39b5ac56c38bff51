"""Finds and rewrites dependent fields: lengths, offsets and indices that describe a dimension.

When that dimension is cut, such a field is stale until its values are rewritten to match.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal

import numpy as np

from badbatch.batch.array import Integers
from badbatch.batch.padding import as_rows
from badbatch.batch.row_columns import evident_columns, is_all_indices, is_table, possible_columns
from badbatch.batch.tree import Node, Place
from badbatch.search.kept import Kept

FieldKind = Literal["lengths", "positions", "offsets", "ends", "counts", "rows", "stride"]
DIVIDERS = ("offsets", "ends", "counts")  # the kinds that divide a flat target among rows

_WORDS: dict[FieldKind, str] = {
    "lengths": "lengths along",
    "positions": "indices into",
    "offsets": "offsets into",
    "ends": "where each row ends in",
    "counts": "each row's number of items in",
    "stride": "the number of rows per key in",
    "rows": "each item's row in",
}
_NAMES: dict[FieldKind, re.Pattern[str]] = {
    "lengths": re.compile(r"len(gth)?s?\b|len(gth)?s?_|num_|size|count", re.IGNORECASE),
    "offsets": re.compile(r"offset|ptr|cu_|split|start", re.IGNORECASE),
}


@dataclass(frozen=True)
class DependentField:
    """A leaf, at `path`, whose values describe the dimension `target`.

    By `kind`, the values are:

    - `lengths`: how much of a padded target each row uses;
    - `positions`: indices into the target;
    - `offsets`, `ends` or `counts`: where each row starts or ends in a flat target, or its number
      of items there;
    - `rows`: for each item of a flat dimension, the index of its row in the target;
    - `stride`: how many rows each key has in a key-major target.
    """

    kind: FieldKind
    path: str
    target: Place
    column: int | None = None  # set if the values are only this column of a table
    keys: str | None = None  # the path of the list of keys, if the rows repeat once per key

    def values(self, leaf: Node) -> Integers:
        """Returns the field's values. Row numbers may be stored as floats."""
        values = leaf.numbers()
        assert values is not None
        return (values if self.column is None else values[:, self.column]).astype(np.int64)

    def __str__(self) -> str:
        column = "" if self.column is None else f"[:, {self.column}]"
        return f"{self.path}{column} holds {_WORDS[self.kind]} {self.target[0]}:{self.target[1]}"


def integers(node: Node) -> Integers | None:
    """Returns a leaf's values as int64, or None if it is empty, a set, or not integers."""
    kind = str(getattr(node.value, "dtype", "int"))
    values = node.numbers() if "int" in kind and not node.is_set else None
    if values is None or values.dtype.kind not in "iu" or not values.size:
        return None
    return values.astype(np.int64, copy=False)


def rewrite(kind: FieldKind, values: Integers, kept: Kept, size: int) -> Integers:
    """Returns a field's values after its target, of `size`, is cut to `kept`.

    A value past the end stays past it by the same distance, and a negative one is unchanged. A cut
    therefore never makes a bad value valid, or a valid one bad.
    """
    if kind == "stride":
        closing = size % values  # 1 if the target is offsets with a closing one
        return np.asarray((len(kept) - closing) // (size // values))
    if kind == "counts":
        return np.diff(rewrite("offsets", np.cumsum(values), kept, size), prepend=0)
    ranks = np.searchsorted(indices_of(kept), values)
    if kind in ("positions", "rows"):
        ranks = np.minimum(ranks, len(kept) - 1)  # a dropped index becomes the next kept one
    return np.where(values < 0, values, np.where(values >= size, values - size + len(kept), ranks))


def indices_of(kept: Kept) -> Integers:
    return np.concatenate([np.arange(*span) for span in kept.spans or [(0, 0)]])


def likely_dependents(root: Node, offenders: Collection[str]) -> list[DependentField]:
    """Returns the fields that look like lengths, offsets or row numbers.

    They are found from their values, since a stale length often raises no error for a probe to
    see. `offenders` holds the paths of the leaves in which a value broke a rule.
    """
    leaves = [node for node in root.leaves() if node.shape and not isinstance(node.value, str)]
    # A vector inside a list item can only describe the tensors of that same item.
    scopes: dict[Any, list[Node]] = {}
    for leaf in leaves:
        scopes.setdefault(leaf.within, []).append(leaf)
    records = {child.path: node for node in root.walk() for child in node.children.values()}
    lists = [node for node in root.walk() if node.is_list and not node.within]
    lists = [node for node in lists if not _is_key_list(node)]
    dependents: list[DependentField] = []
    for leaf in leaves:
        values = integers(leaf) if len(leaf.shape) == 1 else None
        if not (is_table(leaf) and not leaf.within) and (values is None or values.min() < 0):
            continue
        others = [node for node in scopes[leaf.within] if node is not leaf and not node.is_set]
        others.sort(key=lambda node: -_common_prefix(leaf.path, node.path))
        images = [node for node in others if len(node.shape) > 3]
        if values is None:
            readings = _table_readings(leaf, others + lists)
        else:
            readings = chain(
                _keyed_readings(leaf, values, records[leaf.path], others),
                _readings(leaf, values, others, leaf.path in offenders),
                _table_readings(leaf, images if _may_repeat_rows(leaf, values) else []),
            )
        dependents += islice(readings, 1)
    nodes = {leaf.path: leaf for leaf in (*leaves, *lists)}
    return [each for each in dependents if not _has_rival(each, dependents, nodes)]


def _has_rival(field: DependentField, fields: list[DependentField], nodes: dict[str, Node]) -> bool:
    """Whether it merely ascends as offsets do, where counts add up to that very length."""
    size = nodes[field.target[0]].shape[0]
    if field.kind != "offsets" or field.values(leaf := nodes[field.path])[-1] == size:
        return False
    rivals = (x for x in fields if x.kind == "counts" and nodes[x.target[0]].shape[0] == size)
    is_other = any(nodes[x.path].shape != leaf.shape for x in rivals)
    return is_other and not _named("offsets", leaf)


def possible_dependents(leaf: Node, target: Place, size: int) -> Iterator[DependentField]:
    """Yields the ways in which `leaf` could depend on `target`, to try when a cut breaks a run."""
    if leaf.path == target[0]:
        return
    columns = possible_columns(leaf, size) if target[1] == 0 else []
    by_column = [DependentField("rows", leaf.path, target, column) for column in columns]
    whole = list(_possible_as_a_whole(leaf, target, size))
    yield from whole + by_column if columns and is_all_indices(leaf, size) else by_column + whole


def _possible_as_a_whole(leaf: Node, target: Place, size: int) -> Iterator[DependentField]:
    values = integers(leaf)
    if values is None or np.mean(values > size) > 0.5:
        return
    if not leaf.shape and not leaf.is_array:
        if values == size:  # a plain number that differs from the size is an option
            yield DependentField("lengths", leaf.path, target)
        return
    # Lengths go first because a probe can refute them: a position rewritten as a length points
    # past the end. A length rewritten as a position would be wrong and still run.
    kinds: list[FieldKind] = (
        ["lengths", "positions"] if values.ndim <= 1 else ["positions", "lengths"]
    )
    yield from (DependentField(kind, leaf.path, target) for kind in kinds)


def _may_repeat_rows(leaf: Node, values: Integers) -> bool:
    return leaf.is_array and not leaf.within and bool(np.any(np.diff(values) == 0))


def _table_readings(table: Node, others: list[Node]) -> Iterator[DependentField]:
    """Yields the readings of one column of a table as the row of each of its items."""
    for other in others:
        for column in evident_columns(table, other):
            yield DependentField("rows", table.path, (other.path, 0), column)


def _keyed_readings(
    leaf: Node, values: Integers, record: Node, others: list[Node]
) -> Iterator[DependentField]:
    """Yields the readings of a vector as the counts or offsets of a key-major jagged tensor.

    That is TorchRec's layout: a record with a list of keys, one flat tensor, and an entry for each
    row of the first key, then for each row of the second, and so on.
    """
    fields = [] if record.is_list else list(record.children.values())
    flats = [node for node in fields if node in others and node.is_array]
    ascends = values[0] == 0 and bool(np.all(np.diff(values) >= 0))
    kinds: list[tuple[FieldKind, int, int]] = [("counts", len(values), int(values.sum()))]
    kinds += [("offsets", len(values) - 1, int(values[-1]))] if ascends else []
    for keys in filter(_is_key_list, fields):
        for kind, runs, total in kinds:
            # If another tensor is as long, the vector has one entry per row after all.
            rivals = [x for x in others if x.shape[0] == runs != total and not _divides(x, total)]
            if runs > keys.shape[0] and runs % keys.shape[0] == 0 and not rivals:
                fitting = (x for x in flats if x.shape[0] == total and not _divides(x, total))
                targets = ((x.path, 0) for x in fitting)
                yield from (DependentField(kind, leaf.path, x, keys=keys.path) for x in targets)


def _is_key_list(node: Node) -> bool:
    keys = [child.value for child in node.children.values()] if node.is_list else []
    return all(isinstance(key, str) for key in keys) and len(set(keys)) == len(keys) > 1


def _divides(node: Node, total: int) -> bool:
    """Whether a leaf could be the counts of a flat tensor of `total` items."""
    values = integers(node)
    return values is not None and values.ndim == 1 and values.sum() == total


def _readings(
    leaf: Node, values: Integers, others: list[Node], offends: bool
) -> Iterator[DependentField]:
    """Yields what a vector may describe among `others`, with the likeliest reading first."""
    if values[0] == 0 and len(values) > 1 and np.diff(values).min() >= 0:
        yield from _ascending_readings(leaf, values, others)
    if not offends or _named("lengths", leaf):
        yield from _size_readings(leaf, values, others)
    ascends = 1 < len(values) < values[-1] and np.diff(values).min() >= 0
    if leaf.is_array and ascends and not offends:
        flats = (node for node in others if node.shape[0] == values[-1] and node.is_array)
        yield from (DependentField("ends", leaf.path, (x.path, 0)) for x in flats)


def _ascending_readings(
    leaf: Node, values: Integers, others: list[Node]
) -> Iterator[DependentField]:
    """Yields the readings of a vector that ascends from 0: offsets, or row numbers."""
    count, last, steps = len(values), int(values[-1]), np.diff(values)
    named = _named("offsets", leaf)
    flats = [node for node in others if node.shape[0] != count or named]
    if np.all(steps == 1) and not named:
        return  # 0, 1, 2, ... more likely numbers the samples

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
    """Yields the readings of a vector as counts of a flat tensor or lengths of a padded one."""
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
    """Whether each row holds one filler value past its length, and mostly others before it."""
    size = node.shape[dim]
    values = node.numbers() if np.mean(lengths > size) < 0.5 and lengths.min() < size else None
    if values is None or not values.size:
        return False
    lines = as_rows(values, rows, dim)[..., 0]
    past = np.arange(size) >= lengths[:, None]
    filler = lines[past][0]
    return bool(np.all(lines[past] == filler) and np.mean(lines[~past] != filler) > 0.5)


def _named(kind: FieldKind, leaf: Node) -> bool:
    return bool(_NAMES[kind].search(re.split(r"[.\[]", leaf.path)[-1]))


def _common_prefix(path: str, other: str) -> int:
    """Counts the characters that two paths begin with alike."""
    differing = (n for n, (a, b) in enumerate(zip(path, other, strict=False)) if a != b)
    return next(differing, min(len(path), len(other)))
