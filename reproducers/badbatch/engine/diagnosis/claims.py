"""What badbatch may say about the source of a failure. Each claim carries the run that showed it.

`engine.sources` proposes claims and runs the trials. A claim that no run bore out is never built.
"""

from dataclasses import dataclass

from badbatch.batch.cut import Cell, Plan
from badbatch.replay.outcome import Link
from badbatch.replay.patches import Patch


@dataclass(frozen=True)
class Control:
    """A variation of the smallest batch, or of the model, on which the step was seen to pass."""

    plan: Plan
    text: str
    patches: tuple[Patch, ...] = ()


@dataclass(frozen=True)
class BadValues:
    """These cells of the batch cause the failure: with other values in them, the step passes."""

    cells: tuple[Cell, ...]
    control: Control | None  # None where a trace leads to them, and a later fault hides the pass
    verbatim: bool = False  # the first is itself the value that the operator refuses


@dataclass(frozen=True)
class BadWeight:
    """A weight or a buffer holds NaN or infinity: with finite values there, the step passes."""

    name: str
    what: str
    control: Control


@dataclass(frozen=True)
class TooLong:
    """The batch is too long along one axis: it fails at one length, and passes at a shorter one."""

    axis: int
    passes_at: int
    rows: tuple[int, ...] | None  # those too long without their padding; None if it has none
    control: Control


@dataclass(frozen=True)
class ProductOfSizes:
    """A size past a limit is this product, in the whole batch and in the smallest one alike."""

    axes: tuple[int, ...]
    factor: int


@dataclass(frozen=True)
class RandomDraw:
    """The value descends from a random operator, and the step passes under another seed."""

    draw: Link


@dataclass(frozen=True)
class ComputedFrom:
    """The value depends on these leaves: the trace leads to them, or it changed when they did."""

    paths: tuple[str, ...]


@dataclass(frozen=True)
class AnyInput:
    """The step fails alike on zeros, on ones, on other rows, at the least and at twice the size."""


@dataclass(frozen=True)
class GrowingLoss:
    """The training diverged, so whichever batch came next would have overflowed before long."""

    text: str  # from the losses that the run itself gave


Claim = (
    BadValues
    | BadWeight
    | TooLong
    | ProductOfSizes
    | RandomDraw
    | ComputedFrom
    | AnyInput
    | GrowingLoss
)


@dataclass(frozen=True)
class Fix:
    text: str
    tested: bool  # it was applied in a trial, and the step passed
