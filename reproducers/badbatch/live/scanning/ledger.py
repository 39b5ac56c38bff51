"""Keeps what a scan knows of each sample. It outlives the script, which a bad sample may end."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

from badbatch.batch.array import Array
from badbatch.live.scanning.limits import Limits

MAX_FAILURES_WITHOUT_A_PASS = 3

DatasetKind = tuple[str, int | None]  # of a data set: its class and its length
DatasetKey = tuple[str, int | None, int]  # its kind, and which of those it is


class State(IntEnum):
    OUTSIDE = 0  # the loader never draws it, or it was not asked for
    PENDING = 1
    SUSPECT = 2
    PASSED = 3
    BAD = 4


OPEN = (State.PENDING, State.SUSPECT)  # still to be checked


@dataclass(frozen=True)
class Fault:
    """What went wrong in a step."""

    rule: str  # the same for all samples that fail in this way: "nll_loss takes 0 to 9, at a.py:3"
    detail: str = ""  # of this one: "batch['label'] is 10"
    is_fatal: bool = False  # it ended the script
    is_of_loading: bool = False

    @property
    def cause(self) -> str:
        return f"{self.detail}; {self.rule}" if self.detail else self.rule


SKIPPED = Fault("the script passes over it")
"""The script has not run the batch. That is followed up like a fault, to find the sample."""


@dataclass(frozen=True)
class Suspicion:
    """Why a sample must be tried again, apart from the others of its batch."""

    fault: Fault
    together: int  # how many suspects the next batch may hold
    size: int  # of that batch
    strikes: int = 0  # how often it has failed alone
    failed_at: int | None = None  # the step at which it did, if nothing had failed before it


@dataclass(frozen=True)
class Conviction:
    """A sample that has been shown to be bad."""

    index: int  # in the data set under any `Subset`
    fault: Fault
    keys: Mapping[str, str | int]
    content: str = ""  # a digest, for a sample of a stream


@dataclass
class Attempt:
    """How a loop has fared since the script was last started."""

    handed: int = 0  # batches
    steps: int = 0  # those of them that the script has run, or passed over
    has_run: bool = False
    is_clean: bool = True  # none has failed, so the model's state is as it is at any start
    streak: list[int] = field(default_factory=list)  # a suspect, for each step that it just failed


@dataclass(eq=False)
class LoaderLoop:
    """One loop of the script over one data set. Samples go by their position in that data set."""

    dataset: DatasetKey
    is_stream: bool
    batch_size: int  # where sizes vary, the least: any samples fit into that
    has_own_sizes: bool = False  # its sampler sizes each batch, as by a budget of tokens
    states: bytearray = field(default_factory=bytearray)
    suspects: dict[int, Suspicion] = field(default_factory=dict)
    convictions: dict[int, Conviction] = field(default_factory=dict)
    short_size: int = 0  # of an epoch's last batch, until one of that size has run
    lead: int = 0  # batches that the script passes over as it starts, as when it resumes
    asked: set[int] | None = None  # if only some samples are wanted
    witnesses: list[int] = field(default_factory=list)  # others, to compare those with
    is_counted: bool = False  # `states` has all of its samples; a stream must end first
    is_used: bool = False  # a batch of it has reached a model, or has failed
    is_looped: bool = False  # the script has asked one iterator for a second batch
    trains: bool = False
    # If it begins within an epoch of another loop, as an evaluation every N steps does: how long
    # the script took to get there.
    reached_after: float | None = None
    attempt: Attempt = field(default_factory=Attempt)
    limits: Limits = field(default_factory=Limits)  # in a quick scan

    @property
    def checked(self) -> int:
        if self.asked is not None:
            return sum(self.states[x] in (State.PASSED, State.BAD) for x in self.asked)
        return self.states.count(State.PASSED) + len(self.convictions)

    @property
    def left(self) -> int:
        if self.asked is not None:
            return len(self.asked) - self.checked
        return self.states.count(State.PENDING) + len(self.suspects)

    @property
    def only_evaluates(self) -> bool:
        return self.attempt.has_run and not self.trains

    @property
    def is_done(self) -> bool:
        return self.is_counted and not self.left and not self.short_size

    @property
    def bad(self) -> list[Conviction]:
        """The convictions to report."""
        asked = (x for at, x in self.convictions.items() if self.asked is None or at in self.asked)
        found = [each for each in asked if each.fault != SKIPPED]
        if self.is_counted:
            return found
        # A stream with no end goes through its data again and again.
        return [*{x.content or x.index: x for x in reversed(found)}.values()][::-1]

    @property
    def is_hopeless(self) -> bool:
        """Whether each sample that was tried has failed, so the data is hardly at fault."""
        struck = sum(x.strikes > 0 and x.fault != SKIPPED for x in self.suspects.values())
        failures = struck + (len(self.bad) if self.asked is None else 0)
        return failures >= MAX_FAILURES_WITHOUT_A_PASS and State.PASSED not in self.states

    def is_open(self, position: int) -> bool:
        return self.states[position] in OPEN

    def clear(self, position: int) -> None:
        self.states[position] = State.PASSED
        self.suspects.pop(position, None)

    def convict(self, position: int, conviction: Conviction) -> None:
        self.states[position] = State.BAD
        self.suspects.pop(position, None)
        self.convictions[position] = conviction

    def suspect(self, position: int, suspicion: Suspicion) -> None:
        self.states[position] = State.SUSPECT
        self.suspects[position] = suspicion

    def call_witnesses(self) -> None:
        for position in self.witnesses:
            self.states[position] = self.states[position] or State.PENDING


@dataclass
class FileScan:
    """A file of tokens that the script reads without a loader."""

    size: int
    is_done: bool = False
    count: int = 0  # of its bad places
    bad: dict[int, Fault] = field(default_factory=dict)  # the first of those, by offset


@dataclass(frozen=True)
class BadRecord:
    """One of a list or a table, which the script batches by itself."""

    source: Mapping[str, str | int]
    keys: Mapping[str, str | int]
    fault: Fault


class RoundOver(BaseException):
    """Ends the script, which has nothing more to show. `except Exception` lets it through."""


class End(Enum):
    """What ended the script."""

    ITS_OWN = auto()  # its last line, or an error that no batch is to blame for
    BY_A_BATCH = auto()
    IDLE = auto()  # the scan did, since it had nothing more to show


@dataclass(frozen=True)
class ScanBatch:
    """The samples that the scan puts into one batch, and what that batch is to show."""

    rows: Sequence[int]  # positions in the data set
    subjects: Sequence[int] = ()  # those that it is to check. A filler has none
    is_probe: bool = False  # a fault in it can only come from its subjects
    is_control: bool = False  # all of its rows have passed before

    @property
    def is_natural(self) -> bool:
        """Whether the script could meet such a batch. Copies may fail where samples do not."""
        return len({*self.rows}) == len(self.rows) and bool(self.subjects or self.is_control)


@dataclass(frozen=True)
class InFlight:
    """A batch that would be to blame if the process died now."""

    loop: LoaderLoop
    plan: ScanBatch
    is_loading: bool
    names: Mapping[int, Conviction]  # of its subject, if it has only one


@dataclass
class Round:
    """How one start of the script went."""

    passes: int = 0  # over any loader
    was_shortened: bool = False  # one of them had fewer batches than under `python`
    end: End = End.ITS_OWN
    is_stuck: bool = False  # it fails at a certain step, whatever the batch
    error: Fault | None = None  # that ended it, and that no batch is to blame for
    refusal: str | None = None  # of the barrier's, that ended it: "change out/best.pt"
    in_flight: list[InFlight] = field(default_factory=list)  # kept only by a careful scan

    @property
    def is_whole(self) -> bool:
        return self.end is End.ITS_OWN and not (self.was_shortened or self.error or self.refusal)


DIED = Fault("its process died")


@dataclass
class Ledger:
    wanted: Mapping[int, str] | None = None  # the only indices to check, each with its mark or ""
    is_quick: bool = False
    share: tuple[int, int] = (0, 1)  # this rank, and how many divide the samples among them
    careful_for: int = 0  # batches, which are each told of before they run, since one has killed
    may_fill: bool = True  # a loader with nothing to check may yield other samples
    spare_seconds: float = 0.0  # for which epochs keep their length, with nothing to check
    doubted: Round | None = None  # whose error may have come from a shortened epoch
    round: Round = field(default_factory=Round)
    loops: dict[tuple[str | None, bool, DatasetKey], LoaderLoop] = field(default_factory=dict)
    files: dict[str, FileScan] = field(default_factory=dict)
    records: dict[str, BadRecord] = field(default_factory=dict)  # by name, met with no loader
    # By rule, the faults of steps that no batch fed. None once a file is seen to explain it.
    strays: dict[str, Fault | None] = field(default_factory=dict)
    held: Counter[DatasetKind] = field(default_factory=Counter)  # the script's data sets
    drawn: dict[DatasetKind, bytearray] = field(default_factory=dict)  # of those under any `Subset`
    recognised: set[int] = field(default_factory=set)  # the wanted samples found by their marks
    batch_faults: dict[str, Fault] = field(default_factory=dict)  # by rule
    faults: dict[str, None] = field(default_factory=dict)  # of no batch; an ordered set of texts
    gaps: dict[str, None] = field(default_factory=dict)  # what could not be looked at
    notes: dict[str, None] = field(default_factory=dict)

    @property
    def goes_by_index(self) -> bool:
        """Whether only certain indices are wanted, and no others are to be loaded without need."""
        return self.wanted is not None and not any(self.wanted.values())

    def is_mine(self, position: int | Array, size: float, loop: LoaderLoop) -> Any:
        """Returns whether this rank checks the sample, or for an array each of them.

        Each rank takes all of a small data set, since it needs samples to fill its batches.
        """
        rank, ranks = self.share
        return (position % ranks == rank) | (size < 2 * ranks * loop.batch_size)

    def begin_round(self) -> None:
        self.round = Round(error=DIED)  # until it says otherwise
        for loop in self.loops.values():
            loop.attempt = Attempt()

    def relevant(self) -> list[LoaderLoop]:
        """Returns the loops that feed a model, without a mere look at a loader's first batch."""
        used = [x for x in self.loops.values() if x.is_used or x.is_done]
        looped = {each.dataset for each in used if each.is_looped}
        return [
            x for x in used if x.is_looped or x.suspects or x.convictions or x.dataset not in looped
        ]

    def token_files(self) -> dict[str, FileScan]:
        """Returns none where there is a loader, since the files are then its data set's."""
        return {} if self.loops else self.files

    def unfinished(self) -> list[LoaderLoop]:
        return [each for each in self.relevant() if not each.is_done or each.is_hopeless]

    def awaited(self) -> list[float]:
        """Returns how long it took to reach each unfinished loop that needs whole epochs."""
        loops = (each for each in self.unfinished() if not each.is_hopeless)
        return [each.reached_after for each in loops if each.reached_after is not None]

    def unread(self) -> Counter[DatasetKind]:
        """Counts the data sets that the script holds, and of which no batch has reached a model."""
        if self.wanted is not None and self.recognised >= self.wanted.keys():
            return Counter()
        return self.held - Counter(key[:2] for key in {each.dataset for each in self.relevant()})

    def progress(self) -> tuple[object, ...]:
        """Returns a value that changes whenever the scan has learned something."""
        return tuple(
            (x.states.count(State.PASSED), len(x.convictions), x.short_size, x.lead, {**x.suspects})
            for x in self.relevant()
        )
