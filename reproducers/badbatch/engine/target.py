"""The failure that is being shrunk, and the test of whether another run shows the same one."""

from dataclasses import dataclass, replace

from badbatch.batch.probes import Evidence, Reach
from badbatch.contract.failure import Failure, Kind
from badbatch.engine.descent import why_made_by_cut
from badbatch.replay.outcome import MAX_VIOLATIONS, Outcome, TracedViolation
from badbatch.search.search import Verdict

BARE_OPERATORS = 2  # `cross_entropy` is two


@dataclass(frozen=True)
class Target:
    original: Outcome  # of the whole batch
    tolerated: frozenset[Failure]
    """What may fail once the target is repaired: only what did in the last batch accepted."""
    is_of_whole_batch: bool = True  # false if that took too long, and `original` is of a cut one

    @classmethod
    def of(cls, original: Outcome) -> "Target":
        return cls(original, frozenset(original.failures))

    @property
    def keeps_limit(self) -> bool:
        """Whether the step is a bare lookup. With no model, only its table shows the limit."""
        is_bare = self.original.finished and self.original.operators <= BARE_OPERATORS
        return is_bare and bool(self.traced and self.traced.verbatim and not self.traced.table)

    @property
    def failure(self) -> Failure:
        return self.original.failures[0]

    @property
    def traced(self) -> TracedViolation | None:
        """The violation in the whole batch, or None for a failure that no rule covers."""
        return self.original.traced

    @property
    def grows_with_size(self) -> bool:
        """Whether it is memory that ran out, or a size that is too large for a kernel."""
        if not self.traced:
            return self.failure.kind == Kind.OUT_OF_MEMORY
        violation = self.traced.violation
        is_size = violation.kind in (Kind.LAUNCH_LIMIT, Kind.SIZE_LIMIT)
        return is_size and violation.value > violation.valid[1]

    @property
    def has_seen_all(self) -> bool:
        """Whether `original` holds every violation of the whole batch."""
        has_room = len(self.original.violations) < MAX_VIOLATIONS
        return self.is_of_whole_batch and self.original.finished and has_room

    def narrowed_to(self, accepted: Outcome) -> "Target":
        return replace(self, tolerated=frozenset(accepted.failures))

    def violations_in(self, outcome: Outcome) -> list[TracedViolation]:
        return [each for each in outcome.violations if each.violation.failure == self.failure]

    def is_outdone_by(self, outcome: Outcome) -> bool:
        """Returns whether a cut batch shows a real error, where the whole one was only slow."""
        if self.failure.kind != Kind.HANG or not outcome.failures:
            return False
        return bool(outcome.violations) or outcome.failures[0].kills_context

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
        if _is_from_nothing(outcome) and not _is_from_nothing(self.original):
            return "its NaN comes from a tensor that the cut has left empty"
        return next(iter(self._made_by_cut(outcome).values()), None)

    def evidence(self, outcome: Outcome) -> Evidence:
        """Returns what a run says about the axes of its cut, whether or not it kept the failure."""
        known = self.original.failures
        new = [each for each in outcome.violations if each.violation.failure not in known]
        if self.is_outdone_by(outcome):
            return Evidence(Reach.END if outcome.finished else Reach.UNKNOWN, (), outcome.read)
        # A NaN of the cut's making, as from an empty mask, says nothing against the axis.
        moved = [outcome.violations[number] for number in self._made_by_cut(outcome)]
        made = [each for each in (*new, *moved) if not each.nan_origin]
        broken = [each.violation.failure for each in made]
        if outcome.raised and outcome.raised.failure not in self.tolerated:
            broken.append(outcome.raised.failure)
        reach = Reach.BROKEN if broken else Reach.END if outcome.finished else Reach.UNKNOWN
        suspects = [path for each in made for path, _ in (each.cells or each.lookalikes)[:1]]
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
        if (raised := self.original.raised) and raised.own_place:
            echoes.add(raised.failure)
        return [each for each in self.original.failures[1:] if each not in echoes]

    def other_failure_in(self, outcome: Outcome) -> Failure | None:
        """Returns a cut batch's first failure, unless it is the target or of our own making."""
        raised, first = outcome.raised, next(iter(outcome.failures), self.failure)
        is_shape = raised and raised.by_torch and not (outcome.violations or outcome.needs_restart)
        is_ours = raised and raised.own_place and not outcome.violations
        return None if first == self.failure or is_shape or is_ours else first

    def _made_by_cut(self, outcome: Outcome) -> dict[int, str]:
        """Returns the reason for each violation of the cut's own making, by its number."""
        if not (whole := self.violations_in(self.original)):
            return {}
        reasons = {
            number: why_made_by_cut(each, whole, self.has_seen_all)
            for number, each in enumerate(outcome.violations)
            if each.violation.failure == self.failure
        }
        return {number: reason for number, reason in reasons.items() if reason}


def _is_from_nothing(outcome: Outcome) -> bool:
    return bool(outcome.nan_origin and outcome.nan_origin.from_nothing)


def _quoted(failure: Failure) -> str:
    first_line = failure.message.strip().partition("\n")[0]
    return f"{failure.place}: {first_line[:200]}"
