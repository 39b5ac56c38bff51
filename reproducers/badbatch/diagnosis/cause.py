"""One sentence on which value broke which limit."""

import itertools

from badbatch.axes.cut import Cell
from badbatch.diagnosis.facts import Facts, cell_text
from badbatch.guards.violation import Violation, number
from badbatch.replay.outcome import NanOrigin, TracedViolation

MAX_SHOWN = 4  # values, or leaves, that a sentence lists


def cause(facts: Facts) -> str:
    traced = facts.traced
    if traced is None:
        return _unexplained(facts)
    violation = traced.violation
    limit = f"{_taker(violation)} takes {violation.limit}"
    if facts.nan_origin:
        reached = number(violation.value)
        arrival = f"it becomes the index {reached}" if isinstance(violation.value, int) else ""
        return "; ".join(filter(None, [_birth(facts, facts.nan_origin), arrival, limit]))
    if facts.cell:
        value = facts.value_at(facts.cell)
        place = cell_text(facts.cell) + _row_of(facts, facts.cell)
        return f"{place} is {number(value)}; {_own_limit(facts, value) or limit}"
    if violation.coordinates is None:
        return f"{violation.argument} is {number(violation.value)}; {limit}"
    return f"{_computed(facts, traced)}; {limit}"


def _taker(violation: Violation) -> str:
    name = violation.op.removeprefix("aten.").strip("_").removesuffix("_forward")
    if violation.module and name.startswith("embedding"):
        return violation.module
    return f"{name} in {violation.module}" if violation.module else name


def _row_of(facts: Facts, cell: Cell) -> str:
    """An index into a flat tensor says little by itself."""
    axis = facts.layout.owners.get((cell[0], 0), (None,))[0]
    for each in facts.layout.segments:
        if each.flat == axis:
            row = each.row_of(cell[1][0])
            return f" (item {cell[1][0] - each.bounds[row]} of row {row})"
    return ""


def _own_limit(facts: Facts, value: float) -> str | None:
    """Inside a batch of graphs, an index is shifted on its way. Its own limit is its graph's."""
    assert facts.cell
    assert facts.traced
    low, high = facts.traced.violation.valid
    for axis in facts.layout.axes if low <= value <= high else ():
        for dependent in axis.dependents:
            if dependent.path == facts.cell[0]:
                return f"it indexes {dependent.target[0]}, which takes 0 to {axis.size - 1}"
    return None


def _computed(facts: Facts, traced: TracedViolation) -> str:
    violation = traced.violation
    at, value = list(violation.coordinates or ()) or "", number(violation.value)
    if traced.weight:
        return f"the model's own {traced.weight} holds {value}, whatever the batch"
    if traced.cells:
        cell = (facts.smallest if facts.smallest and facts.smallest.cells else traced).cells[0]
        others = sorted(traced.inputs - {cell[0]})[:MAX_SHOWN]
        source = " and ".join([f"{cell_text(cell)} ({number(facts.value_at(cell))})", *others])
    else:
        source = " and ".join(sorted(traced.inputs)[:MAX_SHOWN]) or _kept_text(facts)
    made = f"computed from {source}" if source else "made by the model from the batch's size"
    through = f" through {traced.precision}" if traced.precision else ""
    return f"{violation.argument}{at} is {value}, {made}{through}"


def _birth(facts: Facts, nan_origin: NanOrigin) -> str:
    maker = _maker(nan_origin)
    if nan_origin.weight:
        return f"{nan_origin.weight} holds {nan_origin.what}, so the batch is innocent; {maker} spreads it"  # noqa: E501
    if nan_origin.cell:
        return f"{cell_text(nan_origin.cell)} is {nan_origin.what}"
    made = f"{maker} makes the first {nan_origin.what}, at {list(nan_origin.coordinates)}"
    if nan_origin.after and (nan_origin.after.weight or nan_origin.after.cell):
        made = f"{_birth(facts, nan_origin.after)}, and {made}"
    elif nan_origin.after:
        made += f", from an infinity made by {nan_origin.after.op.removeprefix('aten.')}"
    return f"{facts.blank_slice}, and {made}" if facts.blank_slice else made


def _maker(nan_origin: NanOrigin) -> str:
    module = f" in {nan_origin.site.module}" if nan_origin.site.module else ""
    line = f" ({nan_origin.site.line})" if nan_origin.site.line else ""
    return nan_origin.op.removeprefix("aten.").strip("_") + module + line


def _unexplained(facts: Facts) -> str:
    failure = facts.failure
    said = (failure.message.strip().splitlines() or [failure.kind])[0][:200]
    if facts.nan_origin:
        return f"{_birth(facts, facts.nan_origin)}; then: {said}"
    place = " at ".join(filter(None, [failure.module, failure.line]))
    needs = _kept_text(facts)
    return said + (f" (in {place})" if place else "") + (f"; it needs {needs}" if needs else "")


def _kept_text(facts: Facts) -> str:
    """The result's few values, where no rule says which of them is at fault."""
    told = []
    for leaf in facts.kept_leaves():
        kept = [facts.plan.along(leaf, dim) for dim in range(len(leaf.shape))]
        was_cut = any((leaf.path, dim) in facts.plan.kept for dim in range(len(kept)))
        if isinstance(leaf.value, str) and (was_cut or leaf.within) and len(kept[0]) < 40:
            told.append(f"{leaf.path} = {''.join(leaf.value[i] for i in kept[0])!r}")
        elif leaf.path in facts.matter and kept and facts.values(leaf.path).size:
            first = itertools.product(*(each.between(0, MAX_SHOWN + 1) for each in kept))
            cells = [(leaf.path, at) for at in itertools.islice(first, MAX_SHOWN + 1)]
            texts = [f"{cell_text(cell)} = {number(facts.value_at(cell))}" for cell in cells]
            told += texts if len(cells) <= MAX_SHOWN else [f"the values of {leaf.path}"]
    return " and ".join(told[:MAX_SHOWN])
