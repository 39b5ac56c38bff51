"""Runs the batch as given with one change, and says what became of the failure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from badbatch.contract.failure import Failure, Kind
from badbatch.engine.diagnosis.claims import Change
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.replay.outcome import Outcome, TracedViolation
from badbatch.replay.requests import ListViolations
from badbatch.search.kept import Kept

COSTLY_ELEMENTS = 1 << 27  # computed in one run; about a second on a CPU


@dataclass(frozen=True)
class Effect:
    """What a change does to the whole batch."""

    is_there: bool  # the failure still shows
    is_gone: bool  # the step gets past it, and meets no failure that the change has made
    same: tuple[TracedViolation, ...]  # of the same fault, also where other lines meet it
    left: Failure | None  # the first that it goes on to meet
    is_finished: bool
    is_echoed: bool  # an offending value breaks a rule elsewhere, as an id does as a label

    @property
    def passes(self) -> bool:
        return self.is_gone and self.is_finished and not self.left

    @property
    def verb(self) -> str:
        """What a control says that the batch does, once the failure is gone."""
        return "passes" if self.passes else "gets past this failure"


@dataclass(frozen=True)
class Whole:
    """The batch as given, or some of its rows. It runs each change only once."""

    facts: Facts
    shrunk: Shrunk
    trials: Trials
    cuts: Mapping[int, Kept] = field(default_factory=dict)  # hold for every run
    _seen: list[tuple[Change, Effect]] = field(default_factory=list)

    @property
    def is_costly(self) -> bool:
        """Whether a run is worth its time only for a sentence that has no other evidence."""
        first = self.shrunk.target.original
        # The first replay may have ended early. The smallest batch shows how much more there is.
        share = min(1, max(first.operators, 1) / max(self.shrunk.outcome.operators, 1))
        return self.trials.replays.on_cpu and first.elements / share > COSTLY_ELEMENTS

    @property
    def rows(self) -> range:
        layout = self.facts.layout
        return range(0 if layout.batch_axis is None else layout.axes[layout.batch_axis].size)

    def only(self, rows: Collection[int]) -> "Whole":
        assert self.facts.layout.batch_axis is not None
        return replace(self, cuts={self.facts.layout.batch_axis: Kept.of(rows)})

    def without(self, rows: Collection[int]) -> "Whole":
        return self.only([row for row in self.rows if row not in rows])

    def after(self, change: Change = Change()) -> Effect:  # noqa: B008
        change = replace(change, cuts={**self.cuts, **change.cuts})
        if seen := next((effect for each, effect in self._seen if each == change), None):
            return seen
        layout = self.facts.layout
        plan = layout.plan(layout.whole(change.cuts))
        plan = replace(plan, edits=change.edits, remaps=change.remaps)
        # Without a target a trial gets the longest timeout, as the first replay did.
        trials = replace(self.trials, target=None)
        outcome = trials.run_until_failure(plan, patches=change.patches, question=ListViolations())
        self._seen.append((change, effect := self._effect(outcome, change)))
        return effect

    def _effect(self, outcome: Outcome, change: Change) -> Effect:
        target = self.shrunk.target
        same = tuple(filter(self._is_same_fault, outcome.violations))
        is_there = bool(same) or target.failure in outcome.failures
        # This device may be smaller or slower than the user's, which says nothing of the change.
        others = [x for x in outcome.failures if x.kind not in (Kind.OUT_OF_MEMORY, Kind.HANG)]
        known = {*target.original.failures}
        put_in = {each.to for each in change.remaps}
        of_batch = (x.violation for x in outcome.violations if x.verbatim)
        known |= {each.failure for each in of_batch if each.value not in put_in}
        failed_after = (target.traced or target.original).operators
        got_past = outcome.finished or bool(others) or outcome.operators > failed_after
        return Effect(
            is_there,
            not is_there and got_past and known.issuperset(others),
            same,
            next(iter(others), None),
            outcome.finished,
            any(x.violation.value in {*self.facts.offending, *put_in} for x in outcome.violations),
        )

    def _is_same_fault(self, traced: TracedViolation) -> bool:
        if traced.violation.failure == self.facts.failure:
            return True
        first, nodes = self.facts.traced, self.facts.layout.nodes
        if not (first and first.cells and traced.cells):
            return False
        is_same_field = nodes[first.cells[0][0]].pattern == nodes[traced.cells[0][0]].pattern
        return is_same_field and traced.violation.value in self.facts.offending
