"""Fixes for a few samples that are unlike the rest, where nothing shows why."""

import math
from collections.abc import Iterator

from badbatch.engine.diagnosis.claims import BadValues, Change, TooLong
from badbatch.engine.diagnosis.regions import blank_region
from badbatch.engine.fixes.fault import Fault, Proposal
from badbatch.search.kept import Kept

FEW_ROWS = 2


def _blank(fault: Fault) -> Iterator[Proposal]:
    source = fault.source
    if not (isinstance(source, BadValues) and fault.repair) or source.verbatim:
        return
    value = fault.facts.value_at(source.cells[0])
    if blank_region(fault.facts, source.cells) and not math.isnan(value):
        text = "Nothing there counts. Give it an entry, or skip such samples."
        yield Proposal("empty_row", text, (fault.repair,))
    elif type(value) is int and value in (0, -1) and not fault.facts.nan_origin:
        text = f'If {value} stands for "none" or "off" there, put a real value in its place first.'
        yield Proposal("replace_marker", text, (fault.repair,))


def _corrupt(fault: Fault) -> Iterator[Proposal]:
    layout, found = fault.facts.layout, fault.offenders
    if not found:
        return
    size = 0 if (axis := layout.batch_axis) is None else layout.axes[axis].size
    if axis is not None and 0 < len(found.rows) <= min(size / 2, max(FEW_ROWS, size / 8)):
        rest = Kept.of(set(range(size)).difference(found.rows))
        text = "If those samples are corrupt, leave them out."
        text = text if found.rows[1:] else "If that sample is corrupt, leave it out."
        if isinstance(fault.source, TooLong):
            text = f"Leave out the samples that are longer than {fault.source.passes_at}."
        yield Proposal("leave_out", text, (Change(cuts={axis: rest}),))
    if isinstance(fault.source, BadValues) and fault.repair and len(found.rows) <= FEW_ROWS:
        text = "If that is a mistake in the data, correct it there."
        yield Proposal("correct_value", text, (fault.repair,))


PROPOSERS = (_blank, _corrupt)
