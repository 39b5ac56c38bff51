"""What badbatch may say about the source of a failure.

`engine.sources` suggests claims from runs of the smallest batch. Only one that `engine.audit` has
seen to hold for the whole batch reaches the report.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from badbatch.batch.cut import Cell, Plan
from badbatch.batch.remap import Remap
from badbatch.replay.outcome import Link, Misalignment
from badbatch.replay.patches import Patch
from badbatch.search.kept import Kept

Edits = Mapping[Cell, float]


@dataclass(frozen=True)
class Change:
    """A change to the whole batch, or to the model."""

    edits: Edits = field(default_factory=dict)
    remaps: tuple[Remap, ...] = ()
    cuts: Mapping[int, Kept] = field(default_factory=dict)  # by axis
    patches: tuple[Patch, ...] = ()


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
    repairs: tuple[Edits, ...] = ()  # for computed values: each is enough for the step to pass


@dataclass(frozen=True)
class Shifted:
    """This value is valid, and batching adds to it until it is not."""

    cell: Cell


@dataclass(frozen=True)
class Counter:
    """The failure follows a whole number in the model that each step moves."""

    name: str
    value: int


@dataclass(frozen=True)
class UnusualSize:
    """One row has far more items than any other, or far fewer."""

    row: int
    where: str  # what has that size
    size: int
    nearest: int  # of the other rows' sizes
    axis: int
    usual: Kept  # the indices of that axis which give the row the size `nearest`


@dataclass(frozen=True)
class TooFewFrames:
    """A CTC loss is infinite, since the labels of a row do not fit into its frames."""

    lengths: Misalignment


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
    | Shifted
    | BadWeight
    | Counter
    | UnusualSize
    | TooFewFrames
    | TooLong
    | ProductOfSizes
    | RandomDraw
    | ComputedFrom
    | AnyInput
    | GrowingLoss
)
