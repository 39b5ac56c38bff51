"""Looks for a bad value, with its neighbours, in the files and the tables that the script holds.

That names the record where there is no loader, or where packing has cut the documents into blocks.
"""

import itertools
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from badbatch.batch.array import Array
from badbatch.batch.tree import parse
from badbatch.hooks import mapped_files
from badbatch.hooks.mapped_files import TokenFile
from badbatch.integrations.datasets import is_table, is_view_of, rows_holding
from badbatch.integrations.offers import LoadedBatch
from badbatch.integrations.transformers import is_tokenizer, token_texts
from badbatch.live.samples.identifiers import identifies, keys_of
from badbatch.live.samples.ties import source_of
from badbatch.live.scopes import at_hand, name_of

CONTEXT = 8  # values on each side
LEAST_MATCHING = 3
LEAST_LETTERS, MAX_LETTERS = 10, 200  # the same for a text
MAX_SECONDS = 30.0
MAX_PLACES = 10_000  # a value that is more common marks no single record


@dataclass(frozen=True)
class Holder:
    keys: Mapping[str, str | int]
    source: Mapping[str, str | int]  # {"file": "tokens.bin", "offset": 1234}


def holder_of(
    values: Array, at: int, frames: Sequence[FrameType], recent: Collection[LoadedBatch]
) -> Holder | None:
    """Returns the one place that has `values[at]` among the same neighbours, if all were searched.

    The data sets of the `recent` batches are left out, since an index names their samples.
    """
    held = [x for x in at_hand(frames, _may_hold) if not _is_of_a_loader(x, recent)]
    files = {*filter(None, map(TokenFile.of, held)), *mapped_files.opened()}
    tables = [x for x in held if not isinstance(x, np.memmap)]
    around = [[each.item() for each in side] for side in _sides(values, at)]
    value, end = values[at].item(), time.monotonic() + MAX_SECONDS
    in_files = (place for file in files for place in _in_file(file, value))
    places = itertools.chain(in_files, *(_in_table(x, value, frames) for x in tables))
    best = _best(places, around[0], around[1], LEAST_MATCHING, end)
    # A trainer that tokenizes and packs may leave the script nothing but the texts.
    for tokenizer in at_hand(frames, is_tokenizer)[:1] if best == [] else ():
        texts = token_texts(tokenizer, [value, *around[0], *around[1]])
        before, after = ("".join(texts.get(str(x), "") for x in side) for side in around)
        if word := texts.get(str(value), "").strip():
            places = itertools.chain(*(_in_table(x, word, frames) for x in tables))
            best = _best(places, _letters(before), _letters(after), LEAST_LETTERS, end)
    return best[0] if best and len(best) == 1 else None


Place = tuple[Sequence[Any], Sequence[Any], Holder]  # what stands before it, and after it


def _best(
    places: Iterable[Place | None],
    before: Sequence[Any],
    after: Sequence[Any],
    least: int,
    end: float,
) -> list[Holder] | None:
    """Returns those with the most matching neighbours, or None if the search was given up.

    `places` has a None now and then, so that a long search can be ended.
    """
    scores = dict[str, tuple[int, Holder]]()
    for place in places:
        if time.monotonic() > end or len(scores) > MAX_PLACES:
            return None
        if place:
            score = _common(place[0][::-1], before[::-1]) + _common(place[1], after)
            scores[repr(place[2])] = score, place[2]
    most = max([least, *(score for score, _ in scores.values())])
    return [holder for score, holder in scores.values() if score == most]


def _is_of_a_loader(source: Any, recent: Collection[LoadedBatch]) -> bool:
    """Returns whether it is a loader's data set, or a list of batches that a trainer has drawn."""
    if any(is_view_of(source, each.dataset) for each in recent):
        return True
    ends = (source[0], source[-1]) if type(source) is list else ()
    return any(source_of(parse({"batch": each}), recent) for each in ends)


def _may_hold(value: Any) -> bool:
    is_records = (
        type(value) is list and bool(value) and isinstance(value[0], Mapping | list | tuple)
    )
    return is_records or is_table(value) or isinstance(value, np.memmap)


def _in_table(source: Any, value: int | str, frames: Sequence[FrameType]) -> Iterator[Place | None]:
    table = name_of(source, frames) or "records"
    for row in rows_holding(source, value) if is_table(source) else range(len(source)):
        yield None
        found = (
            _in_texts(source[row], value)
            if isinstance(value, str)
            else _in_record(source, row, value)
        )
        for before, after, where in found:
            own = {name: x for name, x in keys_of(source[row]).items() if identifies(name, x)}
            yield before, after, Holder(own, {"table": table, "row": row, **where})


def _in_texts(record: Any, word: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for column, text in _fields(record):
        for match in re.finditer(re.escape(word), text) if isinstance(text, str) else ():
            before, after = text[: match.start()][-MAX_LETTERS:], text[match.end() :][:MAX_LETTERS]
            yield _letters(before), _letters(after), {"column": column, "offset": match.start()}


def _letters(text: str) -> str:
    """Returns the text without spaces and in lower case, since decoding may change both."""
    return "".join(text.lower().split())


def _sides(run: Any, at: int) -> tuple[Any, Any]:
    sides = run[max(0, at - CONTEXT) : at], run[at + 1 : at + 1 + CONTEXT]
    return [*sides[0]], [*sides[1]]


def _in_record(source: Any, row: int, value: int) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """Yields each place of the value. A label's neighbours are those of the records around it."""
    record = source[row]
    if offsets := _offsets(record, value):
        yield from ((*_sides(record, at), {"offset": at}) for at in offsets)
        return
    for column, held in _fields(record):
        for at in _offsets(held, value):
            yield *_sides(held, at), {"column": column, "offset": at}
        if type(held) is int and held == value:
            around = range(max(0, row - CONTEXT), min(len(source), row + CONTEXT + 1))
            run = [dict(_fields(source[each])).get(column) for each in around]
            yield *_sides(run, row - around.start), {"column": column}


def _fields(record: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(record, Mapping):
        return ((key, x) for key, x in record.items() if isinstance(key, str | int))
    return enumerate(record) if isinstance(record, list | tuple) else ()


def _in_file(file: TokenFile, value: int) -> Iterator[Place | None]:
    whole = file.values()
    for start, chunk in file.chunks():
        yield None
        for at in (np.flatnonzero(chunk == value) + start).tolist():
            yield *_sides(whole, at), Holder({}, {"file": file.name, "offset": file.offset_of(at)})


def _offsets(run: Any, value: int) -> Sequence[int]:
    if isinstance(run, list):
        return [at for at, each in enumerate(run) if type(each) is int and each == value]
    is_vector = getattr(run, "ndim", 0) == 1 and "int" in str(run.dtype)
    return np.flatnonzero(np.array(run.tolist()) == value).tolist() if is_vector else ()


def _common(own: Sequence[Any], wanted: Sequence[Any]) -> int:
    pairs = zip(own, wanted, strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(own), len(wanted)))
