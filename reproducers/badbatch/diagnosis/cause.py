"""One sentence on which value broke which limit."""

import itertools

from badbatch.axes.cut import Cell
from badbatch.diagnosis.facts import Facts, cell_text
from badbatch.guards.violation import Violation, number
from badbatch.replay.outcome import Birth, Offence

MAX_SHOWN = 4  # values, or leaves, that a sentence lists


def cause(facts: Facts) -> str:
    offence = facts.offence
    if offence is None:
        return _unexplained(facts)
    violation = offence.violation
    limit = f"{_taker(violation)} takes {violation.limit}"
    if facts.birth:
        reached = number(violation.value)
        arrival = f"it becomes the index {reached}" if isinstance(violation.value, int) else ""
        return "; ".join(filter(None, [_birth(facts, facts.birth), arrival, limit]))
    if facts.cell:
        value = facts.value_at(facts.cell)
        place = cell_text(facts.cell) + _row_of(facts, facts.cell)
        return f"{place} is {number(value)}; {_own_limit(facts, value) or limit}"
    if violation.coordinates is None:
        return f"{violation.argument} is {number(violation.value)}; {limit}"
    return f"{_computed(facts, offence)}; {limit}"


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
    assert facts.offence
    low, high = facts.offence.violation.valid
    for axis in facts.layout.axes if low <= value <= high else ():
        for tie in axis.ties:
            if tie.path == facts.cell[0]:
                return f"it indexes {tie.target[0]}, which takes 0 to {axis.size - 1}"
    return None


def _computed(facts: Facts, offence: Offence) -> str:
    violation = offence.violation
    at, value = list(violation.coordinates or ()) or "", number(violation.value)
    if offence.weight:
        return f"the model's own {offence.weight} holds {value}, whatever the batch"
    if offence.cells:
        cell = (facts.smallest if facts.smallest and facts.smallest.cells else offence).cells[0]
        others = sorted(offence.inputs - {cell[0]})[:MAX_SHOWN]
        source = " and ".join([f"{cell_text(cell)} ({number(facts.value_at(cell))})", *others])
    else:
        source = " and ".join(sorted(offence.inputs)[:MAX_SHOWN]) or _kept_text(facts)
    made = f"computed from {source}" if source else "made by the model from the batch's size"
    through = f" through {offence.precision}" if offence.precision else ""
    return f"{violation.argument}{at} is {value}, {made}{through}"


def _birth(facts: Facts, birth: Birth) -> str:
    maker = _maker(birth)
    if birth.weight:
        return f"{birth.weight} holds {birth.what}, so the batch is innocent; {maker} spreads it"
    if birth.cell:
        return f"{cell_text(birth.cell)} is {birth.what}"
    made = f"{maker} makes the first {birth.what}, at {list(birth.coordinates)}"
    if birth.after and (birth.after.weight or birth.after.cell):
        made = f"{_birth(facts, birth.after)}, and {made}"
    elif birth.after:
        made += f", from an infinity made by {birth.after.op.removeprefix('aten.')}"
    return f"{facts.blank_slice}, and {made}" if facts.blank_slice else made


def _maker(birth: Birth) -> str:
    module = f" in {birth.site.module}" if birth.site.module else ""
    line = f" ({birth.site.line})" if birth.site.line else ""
    return birth.op.removeprefix("aten.").strip("_") + module + line


def _unexplained(facts: Facts) -> str:
    failure = facts.failure
    said = (failure.message.strip().splitlines() or [failure.kind])[0][:200]
    if facts.birth:
        return f"{_birth(facts, facts.birth)}; then: {said}"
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
