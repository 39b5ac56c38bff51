"""Fixes for ids and labels that are out of range, read from what the offending ones share."""

import math
from collections.abc import Iterator

import numpy as np

from badbatch.batch.remap import Remap
from badbatch.batch.tree import Node
from badbatch.contract.failure import Kind
from badbatch.engine.diagnosis.claims import BadValues, Change, ComputedFrom, RandomDraw
from badbatch.engine.diagnosis.units import holds_tokens
from badbatch.engine.fixes.fault import Fault, Field, Proposal
from badbatch.guards.table import IGNORED
from badbatch.guards.violation import number
from badbatch.replay.patches import Clamped, IgnoreIndex, LargerTable, MoreClasses

MANY_WORDS = 1000  # a table this large holds a vocabulary, whatever its field is called
_MEANINGS = {
    IGNORED: "a label to ignore",
    -200: "the place of an image",
    -1: "padding, or a category that training never saw",
    255: "a void pixel",
    **dict.fromkeys((999, 9999, 65535, 2**31 - 1), "a missing value"),
}


def _two_valued_targets(fault: Fault) -> Iterator[Proposal]:
    if not ((field := fault.field) and "binary" in str(fault.facts.failure.op)):
        return
    distinct = set(np.unique(field.values).tolist())
    if distinct == {-1, 1}:
        text = "The targets are -1 and 1, and this loss takes 0 and 1. Map -1 to 0."
        yield Proposal("zero_and_one", text, (field.changed(-1, -1, to=0),))
    elif distinct == {0, 255}:
        text = "The targets are 0 and 255, as in an image file. Divide them by 255."
        yield Proposal("zero_and_one", text, (field.changed(255, 255, to=1),))


def _wrapped(fault: Fault) -> Iterator[Proposal]:
    if not (field := _integers(fault)) or field.bad.max() >= 0:
        return
    for bits in (8, 16):
        half, first = 2 ** (bits - 1), int(field.bad[0])
        fits = (
            -half <= first
            and field.values.max() < half
            and field.bad.max() + 2 * half <= field.high
        )
        if fits and not (field.bad.size == 1 and first in _MEANINGS):
            text = (
                f"These ids seem to have wrapped around in int{bits}: {first} was "
                f"{first + 2 * half}. Store and read them as uint{bits}, or in a wider type."
            )
            yield Proposal("wider_type", text, (field.changed(-half, -1, add=2 * half),))


def _shifted_range(fault: Fault) -> Iterator[Proposal]:
    if not (field := _integers(fault)) or not math.isfinite(field.high):
        return
    start, top, count = int(field.used.min()), int(field.used.max()), field.high + 1
    # Among few values, the lack of a 0 or of the last class may be chance.
    is_telling = count > 1 and (1 - min(abs(start) / count, 1)) ** field.used.size < 0.05
    fills_range = top - start == field.high and not _are_words(field)
    is_mostly_out = 0 < top - start <= field.high < top and field.offending_share > 0.5
    if start and is_telling and (fills_range or is_mostly_out):
        text = f"The values run from {start} to {top}. {_counted_from(start)}"
        yield Proposal("shift_range", text, (field.changed(start, top, add=-start),))


def _marker(fault: Fault) -> Iterator[Proposal]:
    if not (field := _integers(fault)) or field.bad.size > 1:
        return
    marker = int(field.bad[0])
    if not (marker < 0 or marker in _MEANINGS) or marker == field.high + 1:
        return
    if "nll_loss" not in str(fault.facts.failure.op):
        noun = "value" if fault.facts.failure.kind == Kind.COUNT_OUT_OF_RANGE else "index"
        text = (
            f"If {marker} marks {_MEANINGS.get(marker, 'a gap')}, give those places a valid {noun} "
            "first, and mask them out afterwards."
        )
        change = field.changed(marker, marker, to=0)
        if labels := _copies_of(fault, field):
            in_labels = (Remap(x.pattern, (marker, marker), IGNORED) for x in labels)
            both = Change(remaps=(*change.remaps, *in_labels))
            yield Proposal("replace_marker", f"{text} Their label is then {IGNORED}.", (both,))
        yield Proposal("replace_marker", text, (change,))
        return
    start = f"If {marker} marks {_MEANINGS[marker if marker == 255 else IGNORED]},"
    if field.used.size == field.values.size:
        text = f"{start} pass `ignore_index={marker}` to the loss."
        yield Proposal("ignore_index", text, (Change(patches=(IgnoreIndex(marker),)),))
    else:  # the loss ignores another label already
        ignored = int(np.setdiff1d(field.values, field.used)[0])
        text = f"{start} change it to {ignored}, which the loss ignores."
        yield Proposal("ignore_index", text, (field.changed(marker, marker, to=ignored),))


def _more_classes(fault: Fault) -> Iterator[Proposal]:
    if not (field := _integers(fault)) or fault.facts.failure.kind != Kind.LABEL_OUT_OF_RANGE:
        return
    classes, needed = field.high + 1, int(field.bad.max()) + 1
    if classes <= field.bad.min() and needed <= classes + max(2, 2 * field.bad.size, classes // 50):
        text = f"If the data has {needed} classes, give the output layer that many."
        change = Change(patches=(MoreClasses(int(classes), needed),))
        yield from _or_counted_from_one(field, Proposal("more_classes", text, (change,)))


def _larger_table(fault: Fault) -> Iterator[Proposal]:
    if not ((field := _integers(fault)) and fault.traced and fault.traced.table):
        return
    rows, needed, table = int(field.high) + 1, int(field.bad.max()) + 1, _table_name(fault)
    if field.offending_share > 0.5 and field.values.size > 16 and needed > 2 * rows:
        text = (
            f"Most of these ids are out of range, up to {needed - 1}. Check that they are meant "
            f"for {table}, and not for another table."
        )
        yield Proposal("other_table", text)
    if field.bad.min() < rows or needed - rows > min(rows, max(8, 4 * field.bad.size, rows // 50)):
        return
    larger = LargerTable(rows, needed)
    if not _are_words(field):
        text = (
            f"If {number(int(field.bad[0]))} is a category or a position that training never saw, "
            f"give {table} at least {needed} rows."
        )
        proposal = Proposal("larger_table", text, (Change(patches=(larger,)),))
        # In sequences of ids, a missing 0 says nothing of how they are counted.
        is_sequences = len(field.leaf.shape) > 1 and field.column is None
        yield from [proposal] if is_sequences else _or_counted_from_one(field, proposal)
        return
    start = f"If ids were added without resizing {table}, give it at least {needed} rows"
    hint = " In transformers, call `model.resize_token_embeddings(len(tokenizer))`."
    hint = hint if field.leaf.name == "input_ids" else ""
    alone = Proposal("larger_table", f"{start}.{hint}", (Change(patches=(larger,)),))
    both = Change(patches=(larger, MoreClasses(rows, needed)))
    with_head = Proposal("larger_table", f"{start}, and the output layer too.{hint}", (both,))
    yield from (with_head, alone) if _copies_of(fault, field) else (alone, with_head)


def _off_by_one(fault: Fault) -> Iterator[Proposal]:
    if (field := _integers(fault)) and (change := _less_one(field)):
        text = f"The batch has no 0, and one value too many. {_counted_from(1)}"
        yield Proposal("shift_range", text, (change,))


def _computed_index(fault: Fault) -> Iterator[Proposal]:
    source, traced, offending = fault.source, fault.traced, fault.facts.offending
    if not (traced and offending) or traced.nan_origin or "index" not in traced.violation.kind:
        return
    high, clamped = int(traced.violation.valid[1]), Change(patches=(Clamped(fault.facts.failure),))
    is_value = isinstance(source, BadValues) and not source.verbatim
    held = fault.facts.value_at(source.cells[0]) if isinstance(source, BadValues) else None
    is_rounded = is_value and type(held) is float
    if offending == {high + 1} and high > 1 and (is_rounded or isinstance(source, RandomDraw)):
        text = f"The index lands one past the end. If that edge is allowed, clamp it to {high}."
        yield Proposal("clamp_index", text, (clamped,))
    elif traced.table and min(offending) > high and (is_value or isinstance(source, ComputedFrom)):
        needed = int(max(offending)) + 1
        text = (
            f"If such an index can occur, give {_table_name(fault)} at least {needed} rows, or "
            f"clamp the index to {high}."
        )
        if needed <= 4 * (high + 1):
            larger = Change(patches=(LargerTable(high + 1, needed),))
            yield Proposal("larger_table", text, (larger, clamped))


def _computed_label(fault: Fault) -> Iterator[Proposal]:
    traced, offending = fault.traced, fault.facts.offending
    is_label = fault.facts.failure.kind == Kind.LABEL_OUT_OF_RANGE and not fault.field
    if traced and is_label and offending == {(classes := traced.violation.valid[1] + 1)}:
        text = f"If the labels are meant to reach {classes}, give the output layer one more class."
        change = Change(patches=(MoreClasses(int(classes), int(classes) + 1),))
        yield Proposal("more_classes", text, (change,))


def _or_counted_from_one(field: Field, proposal: Proposal) -> Iterator[Proposal]:
    """One value too many is a new one, or the last of those counted from 1. Both may fit."""
    if change := _less_one(field):
        text = f"{_counted_from(1)} {proposal.text}"
        yield Proposal(f"shift_range or {proposal.kind}", text, (change, *proposal.changes))
    yield proposal


def _less_one(field: Field) -> Change | None:
    span, top = (field.used.min(), field.used.max()), field.high + 1
    fits = span[0] > 0 and span[1] == top and not _are_words(field)
    return field.changed(1, top, add=-1) if fits else None


def _counted_from(start: int) -> str:
    step = f"subtract {start} from" if start > 0 else f"add {-start} to"
    return f"If the values are counted from {start}, {step} them."


def _integers(fault: Fault) -> Field | None:
    return fault.field if fault.field and fault.field.values.dtype.kind in "iu" else None


def _are_words(field: Field) -> bool:
    return holds_tokens(field.leaf) or field.high >= MANY_WORDS


def _copies_of(fault: Fault, field: Field) -> list[Node]:
    """Returns the other leaves that hold its bad value, as a language model's labels do."""
    others = (x for x in fault.facts.layout.root.leaves() if x.pattern != field.leaf.pattern)
    alike = (x for x in others if x.shape == field.leaf.shape)
    return [x for x in alike if field.bad[0] in fault.facts.values(x.path)]


def _table_name(fault: Fault) -> str:
    assert fault.traced and fault.traced.table
    layer, _, name = fault.traced.table.rpartition(".")
    return fault.facts.layer(layer) if layer and name == "weight" else fault.traced.table


PROPOSERS = (
    *(_two_valued_targets, _wrapped, _shifted_range, _marker),
    *(_more_classes, _larger_table, _off_by_one, _computed_index, _computed_label),
)
