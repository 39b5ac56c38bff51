"""The failure that is being shrunk, and the test of whether another run shows the same one."""

from dataclasses import dataclass, replace

from badbatch.axes.discover import Evidence, Reach
from badbatch.failure import Failure
from badbatch.replay.outcome import Outcome, TracedViolation
from badbatch.search.search import Verdict


@dataclass(frozen=True)
class Target:
    original: Outcome  # of the whole batch
    tolerated: frozenset[Failure]
    """What may fail once the target is repaired: only what did in the last batch accepted."""

    @classmethod
    def of(cls, original: Outcome) -> "Target":
        return cls(original, frozenset(original.failures))

    @property
    def failure(self) -> Failure:
        return self.original.failures[0]

    @property
    def traced(self) -> TracedViolation | None:
        """The violation in the whole batch, or None for a failure that no rule covers."""
        return next(iter(self.original.violations), None)

    def narrowed_to(self, accepted: Outcome) -> "Target":
        return replace(self, tolerated=frozenset(accepted.failures))

    def violations_in(self, outcome: Outcome) -> list[TracedViolation]:
        return [each for each in outcome.violations if each.violation.failure == self.failure]

    def verdict(self, outcome: Outcome) -> Verdict:
        if not outcome.failures:
            return Verdict.PASSES
        return Verdict.INVALID if self.difference(outcome) else Verdict.FAILS

    def difference(self, outcome: Outcome) -> str | None:
        """Returns how a failing run differs from the target, in words, or None if it does not."""
        first = outcome.failures[0]
        if first != self.failure:
            return f"it fails elsewhere: {_quoted(first)}"
        if later := next((each for each in outcome.failures if each not in self.tolerated), None):
            return f"once repaired, it goes on to fail anew: {_quoted(later)}"
        if outcome.nan_origin != self.original.nan_origin:
            return "its NaN is made at another place"
        if self._made_by_cut(outcome):
            return "the cut has put a healthy value out of range"
        return None

    def evidence(self, outcome: Outcome) -> Evidence:
        """Returns what a run says about the axes of its cut, whether or not it kept the failure."""
        known = self.original.failures
        new = [each for each in outcome.violations if each.violation.failure not in known]
        # A NaN of the cut's making, as from an empty mask, says nothing against the axis.
        made = [each for each in (*new, *self._made_by_cut(outcome)) if not each.nan_origin]
        broken = [each.violation.failure for each in made]
        if outcome.raised and outcome.raised.failure not in self.tolerated:
            broken.append(outcome.raised.failure)
        reach = Reach.BROKEN if broken else Reach.END if outcome.finished else Reach.UNKNOWN
        suspects = [path for each in made for path, _ in each.cells[:1]]
        suspects += [path for each in made if not each.verbatim for path in sorted(each.inputs)]
        behaviour = outcome.work, tuple(outcome.failures)
        reason = _quoted(broken[0]) if broken else ""
        return Evidence(reach, tuple(dict.fromkeys(suspects)), outcome.read, behaviour, reason)

    def other_failures(self) -> list[Failure]:
        """Returns the whole batch's other failures, but for those that the same value causes."""
        violations = self.original.violations
        marks = [(x.violation.kind, str(x.violation.value), x.cells[:1]) for x in violations]
        pairs = zip(violations, marks, strict=True)
        echoes = {each.violation.failure for each, mark in pairs if mark == marks[0]}
        return [each for each in self.original.failures[1:] if each not in echoes]

    def other_failure_in(self, outcome: Outcome) -> Failure | None:
        """Returns a cut batch's first failure, unless it is ours or a shape that the cut broke."""
        raised, first = outcome.raised, next(iter(outcome.failures), self.failure)
        is_shape = raised and raised.by_torch and not (outcome.violations or outcome.needs_restart)
        return None if first == self.failure or is_shape else first

    def _made_by_cut(self, outcome: Outcome) -> list[TracedViolation]:
        """Returns the violations whose values were healthy until the limit moved under them."""
        originals = self.violations_in(self.original)
        if not originals:
            return []
        ranges = {each.violation.valid for each in originals}
        distances = {_distance(value, each) for each in originals for value in each.values}
        sides = {distance > 0 for distance in distances}

        def is_made(value: float, traced: TracedViolation) -> bool:
            distance = _distance(value, traced)
            if distance != distance or traced.nan_origin:
                return False  # a NaN is judged by where it was made
            if not traced.verbatim:
                return (distance > 0) not in sides
            was_valid = all(low <= value <= high for low, high in ranges)
            return was_valid and distance not in distances

        return [x for x in self.violations_in(outcome) if any(is_made(v, x) for v in x.values)]


def _distance(value: float, traced: TracedViolation) -> float:
    """Returns how far above the valid range a value lies; or below it, if negative."""
    low, high = traced.violation.valid
    return value - (low if value < low else high)


def _quoted(failure: Failure) -> str:
    first_line = failure.message.strip().partition("\n")[0]
    return f"{failure.place}: {first_line[:200]}"
