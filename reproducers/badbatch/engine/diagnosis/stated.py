"""Puts the claim behind a cause into the report as data, so that no reader need parse its words."""

import math

from badbatch.contract.report import BlamedValue, Limit, StatedClaim
from badbatch.engine.diagnosis import claims
from badbatch.engine.diagnosis.cause import MAX_SHOWN
from badbatch.engine.diagnosis.facts import Facts
from badbatch.guards.violation import number


def stated(facts: Facts, source: claims.Claim | None) -> StatedClaim:
    """Returns the claim as data. A result may be redacted, so it shows no more than the cause."""
    limit, axes, traced = None, facts.layout.axes, facts.traced
    if isinstance(source, claims.BadValues):
        traced = facts.violation_from(source.cells[0])
    if traced:
        found = traced.violation
        value, low, high = map(_storable, (found.value, *found.valid))
        limit = Limit(argument=found.argument, value=value, low=low, high=high)
    match source:
        case claims.BadValues(cells, verbatim=verbatim):
            values = [
                BlamedValue(path=x[0], at=list(x[1]), value=_storable(facts.value_at(x)))
                for x in cells[: 1 if verbatim else MAX_SHOWN]
            ]
            return StatedClaim(source="values", limit=limit, values=values)
        case claims.Shifted(cell):
            valid = BlamedValue(path=cell[0], at=list(cell[1]), value=facts.value_at(cell))
            return StatedClaim(source="batching", limit=limit, values=[valid])
        case claims.Counter(name):
            return StatedClaim(source="counter", limit=limit, names=[name])
        case claims.UnusualSize(axis=axis, nearest=nearest):
            names = [axes[axis].name]
            return StatedClaim(source="unusual_size", limit=limit, names=names, passes_at=nearest)
        case claims.TooFewFrames(lengths):
            return StatedClaim(source="too_few_frames", limit=limit, passes_at=lengths.needed)
        case claims.BadWeight(name):
            return StatedClaim(source="weight", limit=limit, names=[name])
        case claims.TooLong(axis, passes_at):
            names = [axes[axis].name]
            return StatedClaim(source="length", limit=limit, names=names, passes_at=passes_at)
        case claims.ProductOfSizes(numbers):
            return StatedClaim(source="sizes", limit=limit, names=[axes[n].name for n in numbers])
        case claims.RandomDraw(draw):
            return StatedClaim(source="random_draw", limit=limit, names=[draw.op])
        case claims.ComputedFrom(paths):
            return StatedClaim(source="computed", limit=limit, names=list(paths))
        case claims.AnyInput():
            return StatedClaim(source="any_input", limit=limit)
        case claims.GrowingLoss():
            return StatedClaim(source="growing_loss", limit=limit)
    is_size = traced is not None and traced.violation.kind.is_limit
    return StatedClaim(source="sizes" if is_size else "unknown", limit=limit)


def _storable(value: float) -> float | str:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else number(value)
