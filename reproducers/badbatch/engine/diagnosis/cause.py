"""Words an established claim as one sentence: which value broke which limit.

Every number here is of the batch as the user gave it.
"""

from collections.abc import Mapping, Sequence

from badbatch.batch.cell_text import cell_text
from badbatch.batch.cut import Cell
from badbatch.batch.lengths import real_lengths
from badbatch.batch.rows import row_of
from badbatch.contract.failure import Kind
from badbatch.engine.diagnosis.claims import (
    AnyInput,
    BadValues,
    BadWeight,
    Claim,
    ComputedFrom,
    Counter,
    GrowingLoss,
    ProductOfSizes,
    RandomDraw,
    Shifted,
    TooFewFrames,
    TooLong,
    UnusualSize,
)
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.diagnosis.regions import blank_region
from badbatch.engine.diagnosis.units import counted_along
from badbatch.guards.violation import Violation, number
from badbatch.output.wording import error_line, limit, short_name, value_at, value_text
from badbatch.replay.outcome import NanOrigin, TracedViolation

MAX_SHOWN = 4  # values, leaves or rows that a sentence lists


def cause(
    facts: Facts,
    source: Claim | None,
    rows: Sequence[int] = (),
    set_by: Mapping[str, str] | None = None,
) -> str:
    """Words a claim. `rows` are at fault, and `set_by` has the statement that made each leaf."""
    traced = facts.traced
    if isinstance(source, GrowingLoss):
        return f"{source.text}; in this step, {cause(facts, None)}"
    if traced is None:
        return _without_rule(facts, source, rows)
    if isinstance(source, AnyInput) and traced.violation.kind is Kind.ACCESS_OUT_OF_BOUNDS:
        return f"{unexplained(facts, traced.violation)}. No value of the batch is at fault"
    if isinstance(source, BadValues | Shifted):
        cell = source.cell if isinstance(source, Shifted) else source.cells[0]
        traced = facts.violation_from(cell) or traced
        is_offset = traced.violation.kind is Kind.ACCESS_OUT_OF_BOUNDS  # made of more than the cell
        is_refused = isinstance(source, BadValues) and source.verbatim and not is_offset
        if is_refused and (broken := _limit_on_cell(facts, cell, traced.violation)):
            made = f", from {set_by[cell[0]]}" if set_by and cell[0] in set_by else ""
            return f"{_cells(facts, (cell,))}{made}; {broken}"
    happened = _what_happened(facts, source, traced, rows)
    return f"{happened}; {limit(traced.violation, facts.classes)}"


def unexplained(facts: Facts, violation: Violation) -> str:
    """Says which value broke which limit, before anything is known of its source."""
    return f"{_offending(violation)}; {limit(violation, facts.classes)}"


def _offending(violation: Violation) -> str:
    return value_at(violation.argument, violation.coordinates, violation.value)


def _what_happened(
    facts: Facts, source: Claim | None, traced: TracedViolation, rows: Sequence[int]
) -> str:
    violation = traced.violation
    offending = _offending(violation)
    rounded = f", through {traced.precision}" if traced.precision else ""
    match source:
        case BadValues(cells):
            return _blamed(facts, cells) + _effect(facts, cells, traced) + rounded
        case BadWeight():
            return _weight(facts, source)
        case Shifted(cell):
            added = "which is valid, but batching adds the sizes of the rows before it"
            return f"{_cells(facts, (cell,))}, {added}, so {_reaches(facts, violation, False)}"
        case Counter(name, value):
            return f"the model's {name} is {value}, so {_reaches(facts, violation, False)}"
        case UnusualSize():
            return f"{_size(source)}, so {_reaches(facts, violation, False)}"
        case TooFewFrames():
            return _frames(facts, source)
        case TooLong(axis, passes_at):
            is_sequence = axis != facts.layout.batch_axis
            fit = f", where {passes_at} {'positions ' if is_sequence else ''}fit"
            return (
                f"{_length(facts, source, rows)}{fit}, so {_reaches(facts, violation, is_sequence)}"
            )
        case ProductOfSizes(axes, factor):
            sizes = [f"{facts.layout.axes[n].size} along {facts.layout.axes[n].name}" for n in axes]
            return f"{offending} = {' x '.join([*sizes, str(factor)] if factor > 1 else sizes)}"
        case RandomDraw(draw):
            return f"{offending}, from a random draw ({facts.call(draw.op, draw.site)}){rounded}"
        case ComputedFrom(paths) if not facts.nan_origin:
            return f"{offending}, computed from {_listed(paths)}{rounded}"
        case AnyInput():
            return f"{offending} on every input that was tried, so the batch is not at fault"
    if facts.nan_origin:
        return _nan(facts, facts.nan_origin) + _index_from_nan(violation)
    if traced.weight:
        return f"{offending}, from the model's own {traced.weight}"
    return offending if violation.coordinates is None else f"{offending}, of unknown origin"


def _without_rule(facts: Facts, source: Claim | None, rows: Sequence[int]) -> str:
    """No rule names a limit here, so the error speaks for itself."""
    failure = facts.failure
    said = error_line(failure.message) or failure.kind
    place = " at ".join(filter(None, [facts.layer(failure.module or ""), failure.line]))
    error = said + (f" (in {place})" if place else "")
    then = f", and {error}" if failure.kind == Kind.NOT_FINITE else f"; then: {error}"
    match source:
        case BadValues(cells) if facts.nan_origin:
            return f"{_blamed(facts, cells)}{_made_nan(facts)}{then}"
        case BadValues(cells):
            return f"{error}; it needs {_cells(facts, cells, '=')}"
        case BadWeight():
            return f"{_weight(facts, source)}{then}"
        case Counter(name, value):
            return f"the model's {name} is {value}{then}"
        case UnusualSize():
            return f"{_size(source)}{then}"
        case TooFewFrames():
            return _frames(facts, source)
        case TooLong():
            passes = f"the step passes up to {source.passes_at}"
            return f"{_length(facts, source, rows)}, and {passes}: {error}"
        case AnyInput():
            return (
                f"{error}; every input that was tried fails, so no value of the batch is at fault"
            )
    # The trace shows that a NaN came before the error, and not that it caused it.
    return f"{error}; before that, {_nan(facts, facts.nan_origin)}" if facts.nan_origin else error


def _limit_on_cell(facts: Facts, cell: Cell, violation: Violation) -> str | None:
    """Returns the limit that the cell's own value breaks, if it breaks one as it stands."""
    low, high = violation.valid
    value = facts.value_at(cell)
    if not low <= value <= high:
        return limit(violation, facts.classes)
    # In a batch of graphs an index is shifted on its way, and its own limit is its graph's.
    for axis in facts.layout.axes:
        for field in axis.dependents:
            if field.path == cell[0] and value >= axis.size:
                return f"it indexes {field.target[0]}, which takes 0 to {axis.size - 1}"
    return None


def _blamed(facts: Facts, cells: tuple[Cell, ...]) -> str:
    return str(blank_region(facts, cells) or _cells(facts, cells))


def _cells(facts: Facts, cells: tuple[Cell, ...], verb: str = "is") -> str:
    texts = [f"{cell_text(facts.layout, x)} {verb} {value_text(facts.value_at(x))}" for x in cells]
    return _listed(tuple(texts))


def _effect(facts: Facts, cells: tuple[Cell, ...], traced: TracedViolation) -> str:
    """Says what the blamed values become, as far as the run of the whole batch shows it."""
    if facts.nan_origin:
        return _made_nan(facts) + _index_from_nan(traced.violation)
    violation = traced.violation
    if violation.coordinates is None:
        return f", and {violation.argument} is {number(violation.value)}"
    noun = "index" if "index" in violation.kind else "value"
    if len(facts.offending) == 1 or (traced.cells and traced.cells[0] in cells):
        return f", which leads to the {noun} {number(violation.value)}"
    return f", which puts {violation.argument} out of range"


def _made_nan(facts: Facts) -> str:
    origin = facts.nan_origin
    return f", and {_nan(facts, origin)}" if origin and not origin.is_held else ""


def _index_from_nan(violation: Violation) -> str:
    is_index = isinstance(violation.value, int)
    return f", which becomes the index {violation.value}" if is_index else ""


def _nan(facts: Facts, origin: NanOrigin) -> str:
    if origin.weight:
        return f"{origin.weight} holds {origin.what}"
    if origin.cell:
        return f"{cell_text(facts.layout, origin.cell)} is {origin.what}"
    made = f"{_maker(facts, origin)} makes the first {origin.what}"
    if not (after := origin.after) or after.is_held:
        return made
    is_elsewhere = after.backward_of or after.site != origin.site
    maker = _maker(facts, after) if is_elsewhere else short_name(after.op)
    return f"{made}, from an infinity that {maker} made"


def _maker(facts: Facts, origin: NanOrigin) -> str:
    if origin.backward_of:
        return f"the backward of {facts.call(origin.backward_of, origin.site)}"
    return facts.call(origin.op, origin.site)


def _weight(facts: Facts, weight: BadWeight) -> str:
    module, _, name = weight.name.rpartition(".")
    owner = f"the {name} of {facts.layer(module)}" if module else f"the model's {name}"
    return f"{owner} holds {weight.what}, and the batch is not at fault"


def _length(facts: Facts, claim: TooLong, rows: Sequence[int]) -> str:
    layout, size = facts.layout, facts.layout.axes[claim.axis].size
    if claim.axis == layout.batch_axis:
        return f"the batch has {size} rows"
    lengths = real_lengths(layout, claim.axis)
    if lengths and not rows:
        padded = counted_along(layout, claim.axis, size)
        return f"the batch is padded to {padded}, and its longest row has {max(lengths)}"
    if lengths:
        longest = max(rows, key=lengths.__getitem__)
        return f"row {longest} has {counted_along(layout, claim.axis, lengths[longest])}"
    row = row_of(layout, (layout.axes[claim.axis].dims[0].paths[0], ())) if rows else None
    owner = "the batch" if row is None else f"row {row}"
    return f"{owner} has {counted_along(layout, claim.axis, size)}"


def _reaches(facts: Facts, violation: Violation, are_positions: bool) -> str:
    """Says how far out the whole batch takes the offending argument."""
    furthest = number(max(facts.offending or [violation.value], key=abs))
    if are_positions and "embedding" in violation.op:
        return f"the position ids reach {furthest}"
    noun = "the index" if "index" in violation.kind else violation.argument
    return f"{noun} reaches {furthest}"


def _size(claim: UnusualSize) -> str:
    bound = "most" if claim.size > claim.nearest else "least"
    others = f"the other rows have at {bound} {claim.nearest}"
    return f"{claim.where} has {claim.size} items, where {others}"


def _frames(facts: Facts, claim: TooFewFrames) -> str:
    lengths, origin = claim.lengths, facts.first_nan_origin
    assert origin
    return (
        f"row {lengths.row} has {lengths.labels} labels, which need {lengths.needed} frames, and "
        f"only {lengths.frames} frames, so {facts.call(origin.op, origin.site)} is infinite"
    )


def _listed(texts: tuple[str, ...]) -> str:
    more = [f"{len(texts) - MAX_SHOWN} more"] if texts[MAX_SHOWN:] else []
    return " and ".join([*texts[:MAX_SHOWN], *more])
