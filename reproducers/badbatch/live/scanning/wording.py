"""Says what went wrong in a step of a scan."""

import torch

from badbatch.engine.diagnosis.facts import short_name
from badbatch.guards.violation import Violation, number
from badbatch.hooks.sites import line_of, stack
from badbatch.live.scanning.ledger import Fault
from badbatch.live.scopes import raised_through

MAX_MESSAGE = 200


def of_violation(violation: Violation, name: str | None, value: float) -> Fault:
    """`name` is that of the offending value in the loader's batch, if it is there."""
    place = _at(violation.line)
    if module := violation.module:
        place = f", in layer {module}{place}" if module.isdigit() else f", in {module}{place}"
    rule = f"{short_name(violation.op)} takes {violation.limit}{place}"
    return Fault(rule, f"{name or violation.argument} is {number(value)}")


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
    line = line_of((frame.f_code.co_filename, number) for frame, number in stack())
    return Fault(f"{what} not finite{_at(line)}")


def of_error(error: BaseException, is_fatal: bool = False, is_of_loading: bool = False) -> Fault:
    line = line_of((frame.f_code.co_filename, number) for frame, number in raised_through(error))
    doing = "loading it" if is_of_loading else "the step"
    rule = f"{doing} raises {type(error).__name__}{_at(line)}"
    return Fault(rule, message(error), is_fatal, is_of_loading)


def message(error: BaseException) -> str:
    """Returns one line of the error's text. A loader's worker puts its traceback before it."""
    lines = str(error).replace("\\n", "\n").strip().splitlines() or [""]
    is_of_worker = "DataLoader worker process" in lines[0] and len(lines) > 1
    line = lines[-1].partition(": ")[2] if is_of_worker else lines[0]
    return line[:MAX_MESSAGE].rstrip(".:")


def _at(line: str | None) -> str:
    return f", at {line}" if line else ""
