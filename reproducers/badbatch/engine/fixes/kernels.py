"""Fixes for a kernel's own limits. No trial can apply them."""

from collections.abc import Iterator

from badbatch.contract.failure import Kind
from badbatch.engine.diagnosis.claims import BadValues
from badbatch.engine.fixes.fault import Fault, Proposal
from badbatch.guards.rules.recurrent import STEPS
from badbatch.guards.violation import Violation, number
from badbatch.output.wording import short_name


def _bounded_access(fault: Fault) -> Iterator[Proposal]:
    if fault.facts.failure.kind != Kind.ACCESS_OUT_OF_BOUNDS:
        return
    if isinstance(fault.source, BadValues):
        text = (
            f"The kernel trusts {fault.source.cells[0][0]}. If that value is wrong, correct the "
            "data. If it is allowed, give the access a `mask`."
        )
    else:
        text = (
            "If the last block can reach past the tensor's end, give the access a `mask`. "
            "Otherwise check the grid, and the sizes and strides that it is given."
        )
    yield Proposal("masked_access", text)


def _limit(fault: Fault) -> Iterator[Proposal]:
    if not (fault.traced and (text := _within_limit(violation := fault.traced.violation))):
        return
    if violation.until:
        release = ".".join(map(str, violation.until))
        text = f"{text} Or upgrade: the limit is known only before PyTorch {release}."
    yield Proposal("newer_pytorch" if violation.until else "within_limit", text)


def _within_limit(violation: Violation) -> str | None:
    low, most = violation.valid[0], number(violation.valid[1])
    if violation.kind is Kind.ALIGNMENT_LIMIT:
        return "Pass a `.clone()` of each view, which starts at an aligned address."
    if violation.multiple_of:
        return f"Pad each group to a multiple of {violation.multiple_of}."
    if not violation.kind.is_limit:
        return None
    if violation.argument == STEPS:
        return f"Run it on chunks of at most {most} steps, and pass the state on."
    if violation.value < low:
        return "Skip an empty slice before it reaches this call."
    name = short_name(violation.op)
    return f"Call {name} on chunks, so that {violation.argument} is at most {most}."


PROPOSERS = (_bounded_access, _limit)
