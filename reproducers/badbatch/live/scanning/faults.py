"""Makes a `Fault` of what went wrong in a step of a scan."""

import torch

from badbatch.guards.violation import Violation
from badbatch.hooks.sites import line_in, stack
from badbatch.live.scanning.ledger import Fault
from badbatch.live.scopes import raised_through
from badbatch.output import wording


def of_violation(violation: Violation, name: str | None, value: float) -> Fault:
    """`name` is that of the offending value in the loader's batch, if it is there."""
    rule = wording.limit(violation) + wording.at_line(violation.line)
    return Fault(rule, wording.value_at(name or violation.argument, None, value))


def of_rows(
    violation: Violation, path: str, values: torch.Tensor, is_bad: torch.Tensor
) -> dict[int, Fault]:
    """Returns the fault of each row that has one. Both tensors have the shape of the batch's."""
    rows = is_bad.reshape(len(is_bad), -1).any(1).nonzero().flatten().tolist()
    faults = {}
    for row in rows:
        place = is_bad[row].nonzero()[0].tolist()
        name = f"{path} at {place}" if place else path
        faults[row] = of_violation(violation, name, values[row][tuple(place)].item())
    return faults


def of_non_finite(what: str) -> Fault:
    line = line_in(stack())
    return Fault(f"{what} not finite{wording.at_line(line)}")


def of_error(error: BaseException, is_fatal: bool = False, is_of_loading: bool = False) -> Fault:
    line = line_in(raised_through(error))
    doing = "loading it" if is_of_loading else "the step"
    rule = f"{doing} raises {type(error).__name__}{wording.at_line(line)}"
    return Fault(rule, message(error), is_fatal, is_of_loading)


def message(error: BaseException) -> str:
    return wording.error_line(str(error).replace("\\n", "\n"))  # a `KeyError` escapes its lines
