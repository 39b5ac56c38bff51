"""Fixes for a few samples that are unlike the rest, where nothing shows why."""

from collections.abc import Iterator

from badbatch.engine.diagnosis.claims import BadValues, Change
from badbatch.engine.fixes.fault import Fault, Proposal
from badbatch.search.kept import Kept


def _switched_off(fault: Fault) -> Iterator[Proposal]:
    source = fault.source
    if not (isinstance(source, BadValues) and fault.repair) or source.verbatim:
        return
    value = fault.facts.value_at(source.cells[0])
    if type(value) is int and value in (0, -1) and not fault.facts.nan_origin:
        text = f'If {value} stands for "none" or "off" there, put a real value in its place first.'
        yield Proposal("replace_marker", text, (fault.repair,))


def _corrupt(fault: Fault) -> Iterator[Proposal]:
    layout, found = fault.facts.layout, fault.offenders
    if not found:
        return
    axis = layout.batch_axis
    if axis is not None and 0 < len(found.rows) <= layout.axes[axis].size / 2:
        rest = Kept.of(set(range(layout.axes[axis].size)).difference(found.rows))
        text = "If those samples are corrupt, leave them out."
        text = text if found.rows[1:] else "If that sample is corrupt, leave it out."
        yield Proposal("leave_out", text, (Change(cuts={axis: rest}),))
    if isinstance(fault.source, BadValues) and fault.repair and len(found.rows) <= 2:
        text = "If that is a mistake in the data, correct it there."
        yield Proposal("correct_value", text, (fault.repair,))


PROPOSERS = (_switched_off, _corrupt)
