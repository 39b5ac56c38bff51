"""What a trial process answers. All of it is plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from badbatch.batch.cut import Cell
from badbatch.bundle.step.constructors import Constructor
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.contract.failure import Failure
from badbatch.guards.violation import Violation
from badbatch.hooks.sites import Site
from badbatch.replay.log_records import LogEntry
from badbatch.replay.slicing.listing import Listing

MAX_VIOLATIONS = 64  # in one outcome; a loop over rows can break one rule thousands of times
MAX_LISTED_VIOLATIONS = 4096  # where the trial has asked for them


@dataclass(frozen=True)
class Link:
    """An operator that a value passed through, and where it was called."""

    op: str
    site: Site


@dataclass(frozen=True)
class Misalignment:
    """A row of a CTC loss whose labels do not fit into its frames."""

    row: int
    labels: int
    needed: int  # frames: one for each label, and a blank between two equal ones
    frames: int


@dataclass(frozen=True)
class NanOrigin:
    """Where a NaN or an infinity was first made or held. Two are equal if that place is."""

    what: str  # "NaN" or "infinity"
    place: tuple[str, Site] | str  # the operator that made it, or the leaf or weight that held it
    op: str = field(compare=False)  # for a held one, the first to read it, which varies with shape
    site: Site = field(compare=False)
    shape: tuple[int, ...] = field(compare=False)
    coordinates: tuple[int, ...] = field(compare=False)
    inputs: frozenset[str] = field(compare=False)  # the leaves that fed it
    number: int = field(compare=False)  # in the order in which the run met them
    weight: str | None = None  # the weight or buffer that already held it
    cell: Cell | None = field(default=None, compare=False)  # or the place in the batch that did
    after: "NanOrigin | None" = field(default=None, compare=False)  # the infinity that led to it
    backward_of: str | None = field(default=None, compare=False)  # if a backward pass made it
    from_nothing: bool = field(default=False, compare=False)  # as from a sum over an empty tensor
    misalignment: Misalignment | None = field(default=None, compare=False)

    @property
    def is_held(self) -> bool:
        """Whether the batch or a weight held it already, so that no operator made it."""
        return bool(self.cell or self.weight)


@dataclass(frozen=True)
class TracedViolation:
    """A violation, with what the trace shows of where its values came from."""

    violation: Violation
    slot: int = 0  # which of the call's tensors offends: `x[i, j]` has one for each dimension
    shape: tuple[int, ...] = ()  # of that tensor
    values: tuple[float, ...] = ()  # the distinct offending ones, or the least and the greatest
    run: int = 0  # how many consecutive integers end at the first of them, as positions do
    inputs: frozenset[str] = frozenset()  # the leaves that it depends on
    cells: tuple[Cell, ...] = ()
    """Where the trace leads for the offending values, that of `violation.value` first.

    Of very many, it holds the first ones and one for each index of each dimension.
    """
    has_all_cells: bool = False
    is_in_item: bool = False  # their leaf is part of one item of a list, such as one graph
    verbatim: bool = False  # the first value stands in its cell as it is, and was not computed
    lookalikes: tuple[Cell, ...] = ()
    """Where the trail is lost: cells that equal the first value. A hint, and no evidence."""
    weight: str | None = None  # the weight or buffer that the tensor is, or is a part of
    table: str | None = None  # the weight or buffer that it indexes
    is_shifted: bool = False  # batching has added to the values, as PyG does to a node's number
    precision: str | None = None  # a 16-bit float type that an index passed through
    draw: Link | None = None  # a random operator that it depends on
    nan_origin: NanOrigin | None = None
    chain: tuple[Link, ...] = ()  # from the leaf that was followed to the call
    operators: int = 0  # that had run before it
    on_gpu: bool = False  # the call that broke the rule would have run there


@dataclass(frozen=True)
class TracedFailure:
    """The error, signal or hang that ended a run, with what is known of where it came from."""

    failure: Failure
    type: str = ""  # of the exception, or the signal's name
    by_torch: bool = False  # torch raised it, as for a shape that does not fit
    nan_origin: NanOrigin | None = None  # of the last NaN made before it
    site: Site | None = None  # where memory ran out, which is no part of that failure's identity
    in_backward: bool = False
    by_compiler: bool = False  # `torch.compile` or a higher-order operator raised it
    by_system: bool = False  # an `OSError`: a file, a socket or a download was not to be had
    call: str | None = None  # with its arguments' shapes and ranges, if the trial asked for it
    own_place: str | None = None  # in badbatch, if the error is ours and so not the user's bug
    refusal: str | None = None  # of the barrier's, that may have caused it: "change out/best.pt"
    globals_read: frozenset[str] = frozenset()  # by the user's functions that it ended
    masked_read: str | None = None  # a variable of theirs in which we have masked a secret


@dataclass(frozen=True)
class Outcome:
    """What happened in one trial."""

    violations: tuple[TracedViolation, ...] = ()
    raised: TracedFailure | None = None
    finished: bool = False  # the step ran to its end
    was_cut_short: bool = False  # to save time or memory
    is_early: bool = False  # it only tells of the first violation; the whole outcome follows
    needs_restart: bool = False  # the process must not serve another trial
    read: frozenset[str] = frozenset()  # leaves that an operator read
    work: int = 0  # a digest of the operators that ran, and their shapes
    operators: int = 0  # how many of those there were, without views
    elements: int = 0  # that they computed
    statements: tuple[str, ...] = ()  # `statement_at` the first failure, and at the NaN behind it
    counters: Mapping[str, int] = field(default_factory=dict)  # with their values before the step
    draws: int = 0  # a digest of the generators' state afterwards; 0 if nothing was drawn
    redirected: bool = False  # the code asked for a CUDA device that it did not get
    written_for_cpu: bool = False  # it ran on the GPU only once the tensors it creates were moved
    launched_triton: bool = False
    listing: Listing | None = None
    constructors: Mapping[str, Constructor] = field(default_factory=dict)
    sources: tuple[SourceFile, ...] = ()
    seconds: float = 0
    log: tuple[LogEntry, ...] = ()  # what the trial process logged meanwhile

    @property
    def traced(self) -> TracedViolation | None:
        """The first violation, if a rule was broken."""
        return next(iter(self.violations), None)

    @property
    def nan_origin(self) -> NanOrigin | None:
        """Where the NaN behind the first failure was made, if one was traced."""
        first = self.traced or self.raised
        return first.nan_origin if first else None

    @property
    def failures(self) -> list[Failure]:
        """Each failure, in the order met. Without the guard, the run would end at the first."""
        met = [traced.violation.failure for traced in self.violations]
        return list(dict.fromkeys([*met, self.raised.failure] if self.raised else met))
