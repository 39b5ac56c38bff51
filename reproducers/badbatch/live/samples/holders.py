"""Looks for a bad value, with its neighbours, in the files and the tables that the script holds.

That names the record where there is no loader, or where packing has cut the documents into blocks.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from badbatch.hooks import mapped_files
from badbatch.hooks.mapped_files import TokenFile
from badbatch.integrations.datasets import is_table, rows_holding
from badbatch.live.samples.identifiers import Identifier, identifies
from badbatch.live.samples.row_order import Array
from badbatch.live.scopes import at_hand, name_of

CONTEXT = 8  # values on each side
LEAST_MATCHING = 3
MAX_SECONDS = 30.0
MAX_PLACES = 10_000  # a value that is more common marks no single record


@dataclass(frozen=True)
class Holder:
    keys: Mapping[str, str | int]
    source: Mapping[str, str | int]  # {"file": "tokens.bin", "offset": 1234}


def holder_of(
    values: Array, at: int, frames: Sequence[FrameType], known: Collection[Any]
) -> Holder | None:
    """Returns the one place that has `values[at]` among the same neighbours, if all were searched.

    `known` are the loaders' own data sets, whose samples are named by their index.
    """
    before, after = values[max(0, at - CONTEXT) : at][::-1], values[at + 1 : at + 1 + CONTEXT]
    held = [x for x in at_hand(frames, _may_hold) if not any(x is each for each in known)]
    files = {*filter(None, map(TokenFile.of, held)), *mapped_files.opened()}
    sources = [*files, *(x for x in held if not isinstance(x, np.memmap))]
    end, scores = time.monotonic() + MAX_SECONDS, dict[str, tuple[int, Holder]]()
    for source in sources:
        for found in _places(source, values[at].item(), frames):
            if time.monotonic() > end or len(scores) > MAX_PLACES:
                return None
            if found:
                run, offset, holder = found
                score = _common(run[max(0, offset - CONTEXT) : offset][::-1], before)
                scores[repr(holder)] = score + _common(run[offset + 1 :][:CONTEXT], after), holder
    ranked = sorted(scores.values(), key=lambda each: -each[0])
    is_clear = ranked and ranked[0][0] >= LEAST_MATCHING
    return ranked[0][1] if is_clear and all(x[0] < ranked[0][0] for x in ranked[1:2]) else None


Place = tuple[Any, int, Holder]  # a run of values, an offset in it, and how to open it


def _may_hold(value: Any) -> bool:
    is_records = (
        type(value) is list and bool(value) and isinstance(value[0], Mapping | list | tuple)
    )
    return is_records or is_table(value) or isinstance(value, np.memmap)


def _places(source: Any, value: int, frames: Sequence[FrameType]) -> Iterator[Place | None]:
    """Also yields None now and then, so that a long search can be ended."""
    if isinstance(source, TokenFile):
        yield from _in_file(source, value)
        return
    table = name_of(source, frames) or "records"
    for row in rows_holding(source, value) if is_table(source) else range(len(source)):
        yield None
        for run, at, where in _in_record(source, row, value):
            keys = Identifier()(None, 0, source[row]).items()
            own = {name: x for name, x in keys if identifies(name, x)}
            yield run, at, Holder(own, {"table": table, "row": row, **where})


def _in_record(source: Any, row: int, value: int) -> Iterator[tuple[Any, int, dict[str, Any]]]:
    """A token has its neighbours in its own record, and a label in the records around it."""
    record = source[row]
    if offsets := _offsets(record, value):
        yield from ((record, at, {"offset": at}) for at in offsets)
        return
    for column, held in _fields(record):
        yield from ((held, at, {"column": column, "offset": at}) for at in _offsets(held, value))
        if type(held) is int and held == value:
            around = range(max(0, row - CONTEXT), min(len(source), row + CONTEXT + 1))
            run = [dict(_fields(source[each])).get(column) for each in around]
            yield run, row - around.start, {"column": column}


def _fields(record: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(record, Mapping):
        return ((key, x) for key, x in record.items() if isinstance(key, str | int))
    return enumerate(record) if isinstance(record, list | tuple) else ()


def _in_file(file: TokenFile, value: int) -> Iterator[Place | None]:
    whole = file.values()
    for start, chunk in file.chunks():
        yield None
        for at in (np.flatnonzero(chunk == value) + start).tolist():
            yield whole, at, Holder({}, {"file": file.name, "offset": file.offset_of(at)})


def _offsets(run: Any, value: int) -> Sequence[int]:
    if isinstance(run, list):
        return [at for at, each in enumerate(run) if type(each) is int and each == value]
    is_vector = getattr(run, "ndim", 0) == 1 and "int" in str(run.dtype)
    return np.flatnonzero(np.array(run.tolist()) == value).tolist() if is_vector else ()


def _common(own: Any, wanted: Array) -> int:
    pairs = zip(own, wanted.tolist(), strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(own), len(wanted)))
