"""Defines `Violation`, which the guard raises. It holds plain data, and so can be pickled."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from badbatch.contract.failure import Failure, Kind

POSITIVE = (math.ulp(0.0), math.inf)


@dataclass(eq=False)
class Violation(RuntimeError, IndexError):
    """An operator was about to run on an argument that its CUDA kernel refuses.

    A CPU raises one base class or the other for these, so code that catches either still does.
    """

    kind: Kind  # equal to its text, such as "index_out_of_range"
    op: str  # "aten.embedding"
    module: str  # the path within the model; "" for the root or the loss
    line: str | None  # the user's "model.py:31"
    argument: str  # "indices", or the size at fault: "the batch size"
    value: float  # the first offending one
    coordinates: tuple[int, ...] | None  # of the value in the argument; None for a size
    valid: tuple[float, float]  # both ends included
    count: int  # how many values of the argument offend
    cuda_text: str  # what CUDA would print; empty where it checks nothing
    until: tuple[int, int] | None = None  # the first release of torch without this limit
    doubtful: bool = False  # CUDA may accept the call after all, so it is no reason to stop a run
    multiple_of: int = 0  # where that is the fault; `valid` then holds the multiple below

    @property
    def limit(self) -> str:
        if self.multiple_of:
            return f"a multiple of {self.multiple_of}"
        low, high = map(number, self.valid)
        if self.valid[0] > self.valid[1]:
            return "no value at all"
        if self.valid == POSITIVE:
            return "more than 0"
        if self.kind == Kind.PROBABILITY_OUT_OF_RANGE and self.valid[1] > 1:
            return f"finite values of {low} or more"  # its upper end is the type's largest number
        if self.valid[1] == math.inf:
            return f"{low} or more"
        return f"only {low}" if low == high else f"{low} to {high}"

    @property
    def summary(self) -> str:
        at = list(self.coordinates) if self.coordinates else ""
        return f"{self.argument}{at} is {number(self.value)}; {self.op} takes {self.limit}"

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, self.op, self.module, self.line, self.summary)

    def __str__(self) -> str:
        place = " at ".join(filter(None, [self.module, self.line]))
        lines = [self.summary + (f" (in {place})" if place else "")]
        if self.cuda_text:
            lines.append(f"CUDA would print: {self.cuda_text}")
        if self.doubtful:
            lines.append("This rule is in doubt: your GPU or your PyTorch may accept the call.")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, each.name) for each in fields(self))


def number(value: float) -> str:
    if value != value:
        return "NaN"
    if isinstance(value, int):
        return str(value)
    # As a Python float, the float32 1.004 is 1.00399995. Print the digits that the user wrote.
    is_float32 = abs(value) < 1e38 and float(np.float32(value)) == value and value % 1
    return f"{float(str(np.float32(value))) if is_float32 else value:.9g}"
