"""The failure that is being shrunk, and the test of whether another run shows the same one."""

from dataclasses import dataclass, field
from functools import cached_property

from badbatch.axes.discover import Evidence, Reach
from badbatch.failure import Failure
from badbatch.replay.outcome import NanOrigin, Outcome, TracedViolation
from badbatch.search.search import Verdict

MAX_OTHERS = 10


@dataclass
class Target:
    original: Outcome  # of the whole batch
    tolerated: set[Failure] = field(init=False)
    """What may fail after the bug is repaired: only what did in the last batch accepted."""
    others: dict[Failure, None] = field(init=False)  # in the order met

    def __post_init__(self) -> None:
        self.tolerated = set(self.original.failures)
        # The bug's own value may go on to break further rules, and is still one fault.
        marks = [
            (x.violation.kind, str(x.violation.value), x.cells[:1])
            for x in self.original.violations
        ]
        echoes = {
            x.violation.failure
            for x, mark in zip(self.original.violations, marks, strict=True)
            if mark == marks[0]
        }
        self.others = dict.fromkeys(x for x in self.original.failures[1:] if x not in echoes)

    @cached_property
    def failure(self) -> Failure:
        return self.original.failures[0]

    @property
    def traced(self) -> TracedViolation | None:
        """None for a failure that no rule covers."""
        return next(iter(self.original.violations), None)

    def violations_in(self, outcome: Outcome) -> list[TracedViolation]:
        return [each for each in outcome.violations if each.violation.failure == self.failure]

    def verdict(self, outcome: Outcome) -> Verdict:
        failures = outcome.failures
        if not failures:
            return Verdict.PASSES
        if failures[0] != self.failure or not self.tolerated.issuperset(failures):
            return Verdict.INVALID
        if nan_origin_in(outcome) != nan_origin_in(self.original) or self._made_by_cut(outcome):
            return Verdict.INVALID
        return Verdict.FAILS

    def evidence(self, outcome: Outcome) -> Evidence:
        """What a run says about a cut, whether or not the cut kept the bug."""
        known = self.original.failures
        new = [each for each in outcome.violations if each.violation.failure not in known]
        # A NaN of the cut's making, as from an empty mask, says nothing against the axis.
        made = [each for each in (*new, *self._made_by_cut(outcome)) if not each.nan_origin]
        if made or (outcome.raised and outcome.raised.failure not in self.tolerated):
            reach = Reach.BROKEN
        else:
            reach = Reach.END if outcome.finished else Reach.UNKNOWN
        suspects = [path for each in made for path, _ in each.cells[:1]]
        suspects += [path for each in made if not each.verbatim for path in sorted(each.inputs)]
        behaviour = outcome.work, tuple(outcome.failures)
        return Evidence(reach, tuple(dict.fromkeys(suspects)), outcome.read, behaviour)

    def note_others(self, outcome: Outcome) -> None:
        """Keeps failures that may be faults of their own, and not shapes that a cut broke."""
        failure, raised = next(iter(outcome.failures), self.failure), outcome.raised
        from_cut = (
            not outcome.violations and raised and raised.by_torch and not outcome.needs_restart
        )
        if failure != self.failure and not from_cut and len(self.others) < MAX_OTHERS:
            self.others.setdefault(failure)

    def _made_by_cut(self, outcome: Outcome) -> list[TracedViolation]:
        """Offences like the bug's whose values were healthy before the limit moved under them."""
        originals = self.violations_in(self.original)
        if not originals:
            return []
        ranges = {each.violation.valid for each in originals}
        distances = {_distance(value, each) for each in originals for value in each.values}
        sides = {distance > 0 for distance in distances}

        def is_made(value: float, traced: TracedViolation) -> bool:
            distance = _distance(value, traced)
            if distance != distance or traced.nan_origin:
                return False  # NaN is judged by its birth
            if not traced.verbatim:
                return (distance > 0) not in sides
            was_valid = all(low <= value <= high for low, high in ranges)
            return was_valid and distance not in distances

        return [
            x for x in self.violations_in(outcome) if any(is_made(value, x) for value in x.values)
        ]


def nan_origin_in(outcome: Outcome) -> NanOrigin | None:
    """Where the NaN behind a run's first failure was made."""
    first = outcome.violations[0] if outcome.violations else outcome.raised
    return first.nan_origin if first else None


def _distance(value: float, traced: TracedViolation) -> float:
    """How far above the valid range a value lies; or below, if negative."""
    low, high = traced.violation.valid
    return value - (low if value < low else high)
