"""Holds a claim against the whole batch. Each kind has the run that would show it false."""

from dataclasses import replace

from badbatch.batch.lengths import real_lengths
from badbatch.batch.remap import Remap
from badbatch.batch.rows import row_of
from badbatch.contract.failure import Kind
from badbatch.engine.audit import values
from badbatch.engine.audit.rows import faulty_rows
from badbatch.engine.audit.upheld import Upheld, offenders
from badbatch.engine.audit.whole import Whole
from badbatch.engine.diagnosis import claims
from badbatch.engine.diagnosis.claims import Change, Claim
from badbatch.replay.patches import FiniteWeights, SetCounter, Unshifted
from badbatch.search.kept import Kept

_OF_ONE_ROW = claims.BadValues | claims.TooLong | claims.UnusualSize


def check(whole: Whole, claim: Claim) -> Upheld | None:
    """Returns what the whole batch bears out of a claim, or None if it refutes the claim."""
    if found := _check(whole, claim):
        return found
    # Other rows may have a fault of the same kind, so the claim may still hold without them.
    if not isinstance(claim, _OF_ONE_ROW) or not (rows := faulty_rows(whole)):
        return None
    assert whole.facts.layout.batch_axis is not None
    others = set(rows).difference(whole.shrunk.best[whole.facts.layout.batch_axis])
    if not (others and (found := _check(whole.without(others), claim))):
        return None
    known = found.offenders
    cells = [(path, tuple(at)) for path, at in known.cells] if known else []
    more = offenders(whole.facts.layout, known.count if known else 0, cells, rows, complete=False)
    return replace(found, offenders=more, control=None)


def _check(whole: Whole, claim: Claim) -> Upheld | None:
    traced = whole.facts.traced
    match claim:
        case claims.BadValues(verbatim=True):
            return values.refused_values(whole, claim)
        case claims.BadValues():
            return values.needed_values(whole, claim)
        case claims.Shifted(cell):
            row = row_of(whole.facts.layout, cell)
            is_healthy = row is not None and whole.only([row]).after().is_gone
            unshifted = Change(patches=(Unshifted(whole.facts.layout.nodes[cell[0]].pattern),))
            return _if_cured(whole, claim, unshifted, f"row {row} alone") if is_healthy else None
        case claims.BadWeight(name):
            finite = Change(patches=(FiniteWeights(name),))
            return _if_cured(whole, claim, finite, "with finite weights, the same batch")
        case claims.Counter(name):
            reset = Change(patches=(SetCounter(name, 0),))
            return _if_cured(whole, claim, reset, f"with {name} at 0, the same batch")
        case claims.TooLong():
            return _too_long(whole, claim)
        case claims.UnusualSize(row=row, axis=axis, usual=usual, nearest=nearest):
            cut = Change(cuts={axis: usual})
            found = _if_cured(whole, claim, cut, f"with {nearest} in row {row}, the batch")
            rows = offenders(whole.facts.layout, 0, (), [row], complete=True)
            return found and replace(found, offenders=rows)
        case claims.RandomDraw():
            return Upheld(claim) if traced and traced.draw and not traced.inputs else None
        case claims.AnyInput():
            return Upheld(claim) if _fails_on_healthy_input(whole) else None
        case claims.ProductOfSizes() | claims.GrowingLoss():
            return Upheld(claim)  # their numbers are those of the whole batch already
    return with_faulty_rows(whole, claim)


def _if_cured(whole: Whole, claim: Claim, change: Change, subject: str) -> Upheld | None:
    if not (effect := whole.after(change)).is_gone:
        return None
    return Upheld(claim, control=f"{subject} {effect.verb}", repair=change)


def with_faulty_rows(whole: Whole, claim: Claim | None) -> Upheld:
    """Accepts a claim that needs no run, and adds the rows without which the failure is gone."""
    facts = whole.facts
    is_limit = facts.traced and facts.traced.violation.kind.is_limit
    if is_limit or facts.failure.kind == Kind.HANG or not (rows := faulty_rows(whole)):
        return Upheld(claim)
    effect, listed = whole.without(rows).after(), " and ".join(map(str, rows))
    control = f"without row{'s' if rows[1:] else ''} {listed}, the batch {effect.verb}"
    return Upheld(claim, offenders(facts.layout, 0, (), rows, complete=True), control)


def _too_long(whole: Whole, claim: claims.TooLong) -> Upheld | None:
    """A length is the limit if the whole batch passes at it, and fails at one more."""
    facts, axis, length = whole.facts, claim.axis, claim.passes_at
    size, dim = facts.layout.axes[axis].size, facts.layout.axes[axis].dims[0]
    if facts.failure.kind == Kind.OUT_OF_MEMORY:  # the other axes take memory too
        length = _longest_that_fits(whole, axis, length)
    ends = Kept.first(length + 1), Kept(((size - length - 1, size),))
    lengths = real_lengths(facts.layout, axis)
    # If it matters which indices are kept, then their values are at fault, or they are padding.
    at_ends = (whole.after(Change(cuts={axis: end})).is_there for end in ends)
    if not (length and (any if lengths else all)(at_ends)):
        return None
    if lengths is None and not _fails_in_other_rows(whole, axis):
        return None
    if not (effect := whole.after(Change(cuts={axis: Kept.first(length)}))).is_gone:
        return None
    control = f"along {facts.layout.axes[axis].name}, {length + 1} fails, {length} {effect.verb}"
    if lengths is None and (facts.layout.has_one_row or dim.ragged):
        row = row_of(facts.layout, (dim.paths[0], ()))
        too_long = {} if row is None else {row: size}
    else:
        too_long = {row: x for row, x in enumerate(lengths or ()) if x > length}
    count = sum(each - length for each in too_long.values())
    found = offenders(facts.layout, count, (), too_long, complete=True) if too_long else None
    return Upheld(replace(claim, passes_at=length), found, control)


def _fails_in_other_rows(whole: Whole, axis: int) -> bool:
    """Where all rows are as long, a length is at fault only if it takes none in particular."""
    layout = whole.facts.layout
    is_shared = not (
        layout.axes[axis].dims[0].ragged or any(x.flat == axis for x in layout.segments)
    )
    return not (is_shared and axis != layout.batch_axis and faulty_rows(whole))


def _longest_that_fits(whole: Whole, axis: int, most: int) -> int:
    fits, too_long, length = 0, most + 1, most
    while fits < length < too_long:
        is_gone = whole.after(Change(cuts={axis: Kept.first(length)})).is_gone
        fits, too_long = (length, too_long) if is_gone else (fits, length)
        length = (fits + too_long) // 2
    return fits


def _fails_on_healthy_input(whole: Whole) -> bool:
    """Whether the batch fails with ones for values too, and no few rows are at fault."""
    fields = dict.fromkeys(leaf.pattern for leaf in whole.shrunk.numeric_leaves)
    ones = Change(remaps=tuple(Remap(field, to=1) for field in fields))
    return whole.after(ones).is_there and not faulty_rows(whole)
