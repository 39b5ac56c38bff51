"""Finds which sample each row of a batch came from, where a collate function may sort and pad."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from badbatch.batch.array import Array
from badbatch.batch.tree import Node, Place, parse

Column = dict[int, Array]  # one field of a batch, by row


def row_places(leaf: Node, root: Node, rows: int) -> Iterator[Place]:
    """Yields each dimension that could count the rows of `leaf`: its own, or a list's around it."""
    yield from ((leaf.path, dim) for dim, size in enumerate(leaf.shape[:2]) if size == rows)
    lists = {node.path: node.shape for node in root.walk()} if leaf.within else {}
    yield from ((path, 0) for path, _ in leaf.within if lists[path] == (rows,))


def match_rows(batch: Any, singles: Sequence[Any]) -> tuple[list[int | None], set[tuple[str, int]]]:
    """Returns for each row the number of its sample, or None; and the fields that showed it.

    `singles` holds each sample, loaded again and collated alone. A field that differs the second
    time, such as an augmented image, fits no row and is left out.
    """
    count = len(singles)
    alone = [_columns(single, 1) for single in singles]
    possible, used = [set(range(count)) for _ in singles], set()
    columns = _columns(batch, count)
    for key, column in columns.items():
        if len(column) == count and all(key in each for each in alone):
            fits = _fitting(column, [each[key][0] for each in alone])
            if all(fits) and len(set().union(*fits)) == count:
                possible = [a & b for a, b in zip(possible, fits, strict=True)]
                used.add(key)
    # Rows that no field tells apart are copies, provided that every field was compared.
    compared_all = {name for name, _ in used} == {name for name, _ in columns}
    if used and compared_all and all(row in each for row, each in enumerate(possible)):
        return list(range(count)), used
    return [min(each) if used and len(each) == 1 else None for each in possible], used


def is_concatenated(batch: Any, singles: Sequence[Any]) -> bool:
    """Returns whether samples of several items each were joined in order, as graphs are."""
    parts = [{x.path: x.numbers() for x in parse({"batch": one}).leaves()} for one in singles]
    for leaf in parse({"batch": batch}).leaves():
        own = [x for part in parts if (x := part.get(leaf.path)) is not None and x.ndim]
        if leaf.shape and len(own) == len(singles) < leaf.shape[0]:
            joined = b"".join(each.tobytes() for each in own)
            is_telling = len({each.tobytes() for each in own}) == len(own)
            is_flat = sum(map(len, own)) == leaf.shape[0]
            if is_telling and is_flat and np.asarray(leaf.numbers()).tobytes() == joined:
                return True
    return False


def _columns(batch: Any, rows: int) -> dict[tuple[str, int], Column]:
    """Returns each way to read a field row by row: along dimension 0 or 1, or -1 for a list."""
    root = parse({"batch": batch})
    columns: dict[tuple[str, int], Column] = defaultdict(dict)
    for leaf in root.leaves():
        values = leaf.numbers()
        if isinstance(leaf.value, str) and leaf.within:  # a file's name survives any augmentation
            values = np.frombuffer(b"\0" + os.fsencode(leaf.value) + b"\0", np.uint8)
        for path, dim in row_places(leaf, root, rows) if values is not None else ():
            assert values is not None
            if path == leaf.path and isinstance(leaf.value, str):
                continue
            if path == leaf.path:
                columns[leaf.path, dim] = dict(enumerate(np.moveaxis(values, dim, 0)))
            else:
                columns[leaf.pattern, -1][dict(leaf.within)[path]] = values
    return columns


def _fitting(column: Column, samples: Sequence[Array]) -> list[set[int]]:
    """Returns for each row the samples that it begins or ends with. The rest may be padding."""
    by_content: dict[tuple[tuple[int, ...], bytes], set[int]] = defaultdict(set)
    for number, sample in enumerate(samples):
        by_content[sample.shape, sample.tobytes()].add(number)
    shapes = {shape for shape, _ in by_content}

    def fitting(row: Array) -> Iterator[int]:
        for shape in (each for each in shapes if len(each) == row.ndim):
            start = tuple(slice(size) for size in shape)
            end = tuple(
                slice(have - size, None) for have, size in zip(row.shape, shape, strict=True)
            )
            for corner in (start, end):
                yield from by_content.get((shape, row[corner].tobytes()), ())

    return [set(fitting(column[row])) for row in range(len(column))]
