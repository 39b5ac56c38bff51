"""The one owner of the best candidate. Passes only propose candidates to it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from badbatch.search.kept import Kept

Candidate = tuple[Kept, ...]  # one entry per axis


class Verdict(Enum):
    FAILS = "fails in the same way"
    PASSES = "passes"
    INVALID = "is no valid input, or fails in another way"


class Stopped(Exception):
    """The budget is spent, or the user asked to stop. The best so far stands."""


def stop_if(is_stopped: bool) -> None:
    if is_stopped:
        raise Stopped


@dataclass(frozen=True)
class Extent:
    """What the search knows of an axis."""

    size: int
    floor: int = 1  # the fewest indices that it may keep


@dataclass
class Search:
    """Judges candidates and keeps the best. Invariant: `best` fails, and never grows."""

    trial: Callable[[Candidate], Verdict]
    elements: Callable[[Candidate], int]
    settle: Callable[[Candidate], Candidate] = lambda candidate: candidate
    """Also drops what depends on dropped indices, such as the ids of a dropped bag."""
    stopped: Callable[[], bool] = lambda: False
    on_trial: Callable[[], None] = lambda: None
    only_sizes_matter: bool = False
    """The failure seems not to depend on values, so passes may test that and skip work."""
    is_monotone: bool = False
    """The failure is a size past a limit, so a part of a batch that passes needs no trial."""
    count_reached: Callable[[], int] = lambda: 0
    """In the best candidate, the offending index is the last of so many consecutive ones."""

    extents: tuple[Extent, ...] = ()
    best: Candidate = ()
    anchors: dict[int, int] = field(default_factory=dict)
    """For some axes, an index that the failure is thought to need."""
    by_length: dict[int, bool] = field(default_factory=dict)
    """For the axes that were tested: whether any indices do as well as these, if as many."""
    trials: int = 0
    _verdicts: dict[Candidate, Verdict] = field(default_factory=dict)

    def add_axes(self, extents: Iterable[Extent]) -> None:
        added = tuple(extents)
        self.extents += added
        self.best += tuple(Kept.first(extent.size) for extent in added)

    def varied(self, changes: Mapping[int, Kept]) -> Candidate:
        return self.settle(tuple(changes.get(axis, kept) for axis, kept in enumerate(self.best)))

    def judge(self, candidate: Candidate) -> Verdict:
        """Runs a trial, unless this candidate was tried before."""
        if any(len(kept) < x.floor for x, kept in zip(self.extents, candidate, strict=True)):
            return Verdict.INVALID
        if candidate not in self._verdicts:
            if self.is_monotone and any(self._is_within(candidate, x) for x in self.passing()):
                return Verdict.PASSES
            stop_if(self.stopped())
            self.trials += 1
            self._verdicts[candidate] = self.trial(candidate)
        return self._verdicts[candidate]

    def attempt(self, changes: Mapping[int, Kept]) -> Verdict:
        """Tries the best with some axes changed. `FAILS` means that it is the new best."""
        candidate = self.varied(changes)
        if self._weight(candidate) >= self._weight(self.best):
            return Verdict.INVALID
        verdict = self.judge(candidate)
        if verdict is Verdict.FAILS:
            self.best = candidate
        self.on_trial()
        return verdict

    def accepts(self, changes: Mapping[int, Kept]) -> bool:
        return self.attempt(changes) is Verdict.FAILS

    def passing(self) -> list[Candidate]:
        """Returns the candidates that were seen to pass, with every axis that is known now."""
        seen = (each for each, verdict in self._verdicts.items() if verdict is Verdict.PASSES)
        return [each for each in seen if len(each) == len(self.best)]

    def forget(self) -> None:
        """Drops past verdicts, for when the conditions of a trial have changed."""
        self._verdicts.clear()

    def restart_from(self, candidate: Candidate) -> None:
        """Takes a failing candidate that is no larger, and that no pass would have proposed."""
        self.best = candidate
        self.forget()

    def _is_within(self, part: Candidate, whole: Candidate) -> bool:
        return all(
            len(own) <= len(other) if self.by_length.get(axis) else own & other == own
            for axis, (own, other) in enumerate(zip(part, whole, strict=True))
        )

    def _weight(self, candidate: Candidate) -> tuple[int, int]:
        return self.elements(candidate), sum(map(len, candidate))
