"""One sentence on which value broke which limit."""

import itertools

from badbatch.diagnosis.facts import Facts, cell_text
from badbatch.guards.violation import Violation, number
from badbatch.replay.outcome import Birth, Offence
from badbatch.report import Offenders

MAX_SHOWN = 4  # values, or leaves, that a sentence lists
MAX_CELLS = 1000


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
        return f"{cell_text(facts.cell)} is {number(value)}; {_own_limit(facts, value) or limit}"
    if violation.coordinates is None:
        return f"{violation.argument} is {number(violation.value)}; {limit}"
    return f"{_computed(facts, offence)}; {limit}"


def offenders(facts: Facts) -> Offenders | None:
    if not facts.offence or facts.offence.violation.coordinates is None:
        return None
    layout, rows = facts.layout, set[int]()
    batch = next((n for n, axis in enumerate(layout.axes) if axis.name == "batch"), 0)
    flats = {each.flat: each.bounds for each in layout.segments if each.rows == batch}
    for offence in facts.offences if offence_is_local(facts) else ():
        for place, indices in offence.spread.items():
            owner = layout.owners.get(place, (None,))[0]
            if owner == batch:
                rows.update(indices)
            elif owner in flats:
                rows.update((flats[owner].searchsorted(indices, "right") - 1).tolist())
            within = layout.nodes[place[0]].within
            rows.update(
                i for outer, i in within if layout.owners.get((outer, 0), (None,))[0] == batch
            )
    cells = [(path, list(at)) for offence in facts.offences for path, at in offence.cells]
    count = sum(offence.violation.count for offence in facts.offences)
    return Offenders(count=count, rows=sorted(rows)[:MAX_CELLS], cells=cells[:MAX_CELLS])


def offence_is_local(facts: Facts) -> bool:
    """Whether the cells that the trace found are where the fault lies."""
    return not facts.birth or facts.birth.cell is not None


def _taker(violation: Violation) -> str:
    name = violation.op.removeprefix("aten.").strip("_").removesuffix("_forward")
    if violation.module and name.startswith("embedding"):
        return violation.module
    return f"{name} in {violation.module}" if violation.module else name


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
