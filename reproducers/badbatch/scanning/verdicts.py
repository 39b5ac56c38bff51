"""Turns what a batch showed into what is known of its samples."""

from badbatch.scanning.handed import Handed
from badbatch.scanning.ledger import Fault, Ledger


def settle(batch: Handed, ledger: Ledger) -> None:
    """Clears, convicts or suspects each sample that the batch was to check."""
    source, identify = batch.origin.source, batch.origin.identify
    subjects = [position for position in batch.plan.subjects if source.is_open(position)]
    for position in subjects:
        if fault := batch.row_faults.get(position):
            source.convict(position, identify(position, fault))
    rest = [position for position in subjects if source.is_open(position)]
    if not (rest and batch.fault):
        for position in rest:
            source.clear(position)
    elif _is_proof(batch, batch.fault):
        source.convict(rest[0], identify(rest[0], batch.fault))
    else:
        source.suspect(rest, batch.fault, batch.step)
        if not batch.row_faults:
            ledger.batch_faults.setdefault(batch.fault.rule, batch.fault)


def _is_proof(batch: Handed, fault: Fault) -> bool:
    """Returns whether the fault can only have come from the batch's one subject."""
    if not (batch.plan.is_probe and len(batch.plan.subjects) == 1):
        return False
    if not fault.is_fatal or batch.step == 0:
        return True
    # A script may also crash at a certain step, whatever the batch.
    before = batch.origin.source.suspects.get(batch.plan.subjects[0])
    return before is not None and before.fault.rule == fault.rule and before.step != batch.step
