"""Turns what a batch showed into what is known of its samples.

A sample is blamed only if it fails, and a good one passes in the same place. That is seen in one
of three ways:

- The offending value lies in its own row of the batch.
- It fails alone in two steps running, and the next batch passes. So the model is not failing on
  everything by now, nor at every so many steps.
- It fails alone at some step, and after a new start a good batch passes at that very step. That
  is for a sample that ends the script, or spoils a state that steps hand on.
"""

import math
from dataclasses import replace

from badbatch.live.scanning.ledger import (
    SKIPPED,
    Fault,
    InFlight,
    Ledger,
    LoaderLoop,
    State,
    Suspicion,
)
from badbatch.live.scanning.pending import Pass, PendingBatch
from badbatch.live.scanning.plans import STREAK

PARTS = 16  # that a failing batch is split into, to find the sample at fault


def settle(batch: PendingBatch, ledger: Ledger) -> None:
    """Clears, convicts or suspects each sample that the batch was to check."""
    loop, fault = batch.origin.loop, batch.fault
    attempt = loop.attempt
    if fault == SKIPPED and not attempt.has_run:
        attempt.steps += 1
        loop.lead = max(loop.lead, attempt.steps)
        return
    for position, own in batch.row_faults.items():
        if loop.states[position] not in (State.OUTSIDE, State.BAD):
            _convict(batch, position, own)
    subjects = [position for position in batch.plan.subjects if loop.is_open(position)]
    if fault is None:
        _after_a_pass(batch, subjects)
    else:
        _after_a_failure(batch, subjects, fault, ledger)
    if len(batch.plan.rows) == loop.short_size and fault != SKIPPED:
        loop.short_size = 0
    if not (fault and fault.is_of_loading):
        attempt.steps += 1
        attempt.has_run = True
        attempt.is_clean &= fault in (None, SKIPPED) and not batch.row_faults


def in_flight(batch: PendingBatch, is_loading: bool) -> InFlight:
    """Describes the batch in case the process dies. Only a death in loading names a sample."""
    subjects = batch.plan.subjects if is_loading and batch.plan.is_probe else ()
    names = {x: batch.origin.identify(x, Fault("", is_of_loading=True)) for x in subjects[:1]}
    return InFlight(batch.origin.loop, batch.plan, is_loading, names)


def settle_death(flight: InFlight, how: str, ledger: Ledger) -> None:
    """Charges the death of the script's process, such as by "SIGSEGV", to a batch."""
    doing = "loading it" if flight.is_loading else "the step"
    fault = Fault(f"{doing} kills the process ({how})", "", True, flight.is_loading)
    origin = Pass(flight.loop, lambda at, fault: replace(flight.names[at], fault=fault), False)
    settle(PendingBatch(origin, flight.plan, None, fault=fault), ledger)


def _after_a_pass(batch: PendingBatch, subjects: list[int]) -> None:
    loop = batch.origin.loop
    attempt = loop.attempt
    for position in subjects:
        loop.clear(position)
    proven = attempt.streak[:1] if len(attempt.streak) >= STREAK else []
    if attempt.is_clean:
        proven += [x for x, why in loop.suspects.items() if why.failed_at == attempt.steps]
    for position in proven:
        if suspicion := loop.suspects.get(position):
            _convict(batch, position, suspicion.fault)
    attempt.streak = []


def _after_a_failure(
    batch: PendingBatch, subjects: list[int], fault: Fault, ledger: Ledger
) -> None:
    loop, plan = batch.origin.loop, batch.plan
    attempt = loop.attempt
    # A crash that a filler was running at may belong to what follows the loop.
    is_its_own = plan.subjects or not fault.is_fatal or len(plan.rows) == loop.short_size
    if is_its_own and plan.is_natural and fault != SKIPPED and not batch.row_faults:
        ledger.batch_faults.setdefault(fault.rule, fault)
    if plan.is_control and attempt.is_clean:
        _blame_the_step(loop, fault, ledger)
    size = len(plan.rows) if loop.has_own_sizes else loop.batch_size
    is_alone = plan.is_probe and len(plan.subjects) == 1 and bool(subjects)
    if not fault.is_of_loading:
        before = attempt.streak if attempt.streak[:1] == subjects else []
        attempt.streak = [*before, *subjects] if is_alone else []
    if is_alone:
        _strike(batch, subjects[0], Suspicion(fault, 1, size))
    else:
        # Each crash costs a start of the script, so those suspects are tried one by one.
        together = 1 if fault.is_fatal else math.ceil(len(subjects) / PARTS)
        for position in subjects:
            if position not in loop.suspects or plan.is_probe:
                loop.suspect(position, Suspicion(fault, together, size))
    if subjects:
        loop.call_witnesses()


def _strike(batch: PendingBatch, position: int, suspicion: Suspicion) -> None:
    """Notes that a sample has failed alone."""
    loop, fault = batch.origin.loop, suspicion.fault
    before = loop.suspects.get(position, suspicion)
    if fault.is_of_loading and before.strikes and State.PASSED in loop.states:
        _convict(batch, position, fault)  # it has no place among the steps
        return
    has_place = loop.attempt.is_clean and not fault.is_of_loading
    failed_at = loop.attempt.steps if has_place else before.failed_at
    loop.suspect(position, replace(suspicion, strikes=before.strikes + 1, failed_at=failed_at))


def _blame_the_step(loop: LoaderLoop, fault: Fault, ledger: Ledger) -> None:
    """Ends the scan if good samples fail at the very step at which a suspect has."""
    step = loop.attempt.steps
    if any(each.failed_at == step for each in loop.suspects.values()):
        ledger.round.is_stuck = True
        ledger.batch_faults.pop(fault.rule, None)
        why = "whatever its batch, so look at what one step hands on to the next"
        ledger.faults[f"Step {step + 1} fails {why}: {fault.cause}."] = None


def _convict(batch: PendingBatch, position: int, fault: Fault) -> None:
    batch.origin.loop.convict(position, batch.origin.identify(position, fault))
