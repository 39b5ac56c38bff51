"""Keeps what a scan knows of each sample. It outlives the script, which a bad sample may end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

PARTS = 16  # that a failing batch is split into, to find the sample at fault
DIED = "its process died"
MAX_ERRORS_WITHOUT_A_PASS = 3

DatasetKey = tuple[str, int | None, int]  # its class, its length, and which of those it is


class State(IntEnum):
    OUTSIDE = 0  # the loader never draws it, or it was not asked for
    PENDING = 1
    SUSPECT = 2
    PASSED = 3
    BAD = 4


@dataclass(frozen=True)
class Fault:
    """What went wrong in a step."""

    rule: str  # the same for all samples that fail in this way: "nll_loss takes 0 to 9, at a.py:3"
    detail: str = ""  # of this one: "batch['label'] is 10"
    is_error: bool = False  # something raised, and no rule foresaw it
    is_fatal: bool = False  # it ended the script

    @property
    def cause(self) -> str:
        return f"{self.detail}; {self.rule}" if self.detail else self.rule


@dataclass(frozen=True)
class Suspicion:
    """Why a sample must be tried again, apart from the others of its batch."""

    fault: Fault
    step: int  # how many batches of its source the script had run before
    together: int  # how many suspects the next batch may hold


@dataclass(frozen=True)
class Finding:
    index: int  # in the data set under any `Subset`
    fault: Fault
    keys: Mapping[str, str | int]


@dataclass(eq=False)
class Source:
    """One loop of the script over one data set. Samples go by their position in that data set."""

    dataset: DatasetKey
    is_stream: bool
    batch_size: int
    states: bytearray = field(default_factory=bytearray)
    suspects: dict[int, Suspicion] = field(default_factory=dict)
    findings: dict[int, Finding] = field(default_factory=dict)
    is_counted: bool = False  # `states` has all of its samples; a stream must end first
    is_used: bool = False  # a batch of it has reached a model, or has failed
    is_looped: bool = False  # the script has asked one iterator for a second batch
    trains: bool = False

    @property
    def checked(self) -> int:
        return self.states.count(State.PASSED) + len(self.findings)

    @property
    def left(self) -> int:
        return self.states.count(State.PENDING) + len(self.suspects)

    @property
    def is_done(self) -> bool:
        return self.is_counted and not self.left

    def is_open(self, position: int) -> bool:
        return self.states[position] in (State.PENDING, State.SUSPECT)

    def clear(self, position: int) -> None:
        self.states[position] = State.PASSED
        self.suspects.pop(position, None)

    def convict(self, position: int, finding: Finding) -> None:
        self.states[position] = State.BAD
        self.suspects.pop(position, None)
        self.findings[position] = finding

    def suspect(self, positions: list[int], fault: Fault, step: int) -> None:
        # Each crash costs a start of the script, so those suspects are tried one by one.
        together = 1 if fault.is_fatal else math.ceil(len(positions) / PARTS)
        suspicion = Suspicion(fault, step, together)
        for position in positions:
            self.states[position] = State.SUSPECT
            self.suspects[position] = suspicion


@dataclass
class Ledger:
    wanted: frozenset[int] | None = None  # the only indices to check
    may_fill: bool = True  # a loader with nothing to check may yield other samples
    sources: dict[tuple[str | None, bool, DatasetKey], Source] = field(default_factory=dict)
    unopened: set[DatasetKey] = field(default_factory=set)  # a loader was made, and never read
    batch_faults: dict[str, Fault] = field(default_factory=dict)  # by rule
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    has_gaps: bool = False  # a loader had to be left as it is
    error: str | None = None  # that ended the latest round, and that no batch is to blame for
    was_cut_short: bool = False  # a batch ended the latest round

    def note(self, text: str) -> None:
        self.notes[text] = None

    def of_dataset(self, dataset: DatasetKey) -> list[Source]:
        return [each for each in self.sources.values() if each.dataset == dataset]

    def relevant(self) -> list[Source]:
        """Returns the sources that feed a model, without a mere look at a loader's first batch."""
        used = [x for x in self.sources.values() if x.is_used or x.is_done or x.suspects]
        looped = {each.dataset for each in used if each.is_looped}
        return [
            x for x in used if x.is_looped or x.suspects or x.findings or x.dataset not in looped
        ]

    def unfinished(self) -> list[Source]:
        return [each for each in self.relevant() if not each.is_done or self.is_hopeless(each)]

    def is_hopeless(self, source: Source) -> bool:
        """Returns whether each sample that was tried raised, so the data is hardly at fault."""
        errors = sum(each.fault.is_error for each in source.findings.values())
        has_none_passed = self.wanted is None and State.PASSED not in source.states
        return errors >= MAX_ERRORS_WITHOUT_A_PASS and has_none_passed

    def progress(self) -> tuple[object, ...]:
        """Returns a value that changes whenever the scan has learned something."""
        return tuple((each.checked, frozenset(each.suspects.items())) for each in self.relevant())
