"""Stage 3: finds the batch's axes, and searches along them for the smallest batch that fails."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from badbatch.batch.cut import Plan
from badbatch.batch.dependent_fields import likely_dependents
from badbatch.batch.dims import stated_axes
from badbatch.batch.discover import find_axes
from badbatch.batch.layout import Layout
from badbatch.batch.lengths import real_lengths
from badbatch.batch.probes import Evidence
from badbatch.batch.tree import Node
from badbatch.contract.failure import Failure
from badbatch.engine import flakiness
from badbatch.engine.hints import hints
from badbatch.engine.progress import ProgressReporter
from badbatch.engine.reproduce import Reproduction
from badbatch.engine.target import Target
from badbatch.engine.trials import Trials
from badbatch.replay.outcome import Outcome
from badbatch.replay.requests import Conditions
from badbatch.search.kept import Kept
from badbatch.search.passes import follow, minimise, window
from badbatch.search.search import Candidate, Extent, Search, Stopped, Verdict

log = logging.getLogger(__name__)

Spans = Mapping[str, Sequence[tuple[int, int]]]  # the ranges kept of each axis, by its key

MAX_OTHERS = 10
RESEED_SECONDS = 20.0
MANY_SEEDS, FEW_SEEDS = 20_000, 20


@dataclass(frozen=True)
class Shrunk:
    """The smallest failing batch that was found. It fails like `target` under `conditions`."""

    target: Target
    conditions: Conditions
    layout: Layout
    best: Candidate
    outcome: Outcome  # of the run in which it failed
    is_complete: bool  # the search ran to its end, so no kept index can go
    rate: float  # the share of runs that fail
    needs_seed: bool
    passing: tuple[Candidate, ...]  # the candidates that were seen to pass
    other_failures: tuple[Failure, ...]
    restarts: int  # of the runner, up to here

    @property
    def plan(self) -> Plan:
        return self.layout.plan(self.best)

    @cached_property
    def numeric_leaves(self) -> list[Node]:
        """The arrays and lists of numbers that still hold a value in the smallest batch."""
        plan = self.plan
        return [
            leaf
            for leaf in self.layout.root.leaves()
            if self.layout.is_alive(leaf.path, plan)
            and (leaf.is_array or isinstance(leaf.value, list))
            and leaf.numbers() is not None
            and all(plan.shape_of(leaf))
        ]

    def plan_with(self, axis: int, kept: Kept) -> Plan:
        """Returns the plan of the smallest batch, with these indices along one axis."""
        return self.layout.plan((*self.best[:axis], kept, *self.best[axis + 1 :]))

    def trials(self, base: Trials) -> Trials:
        """Returns `base`, set up to judge further runs as the search did."""
        return replace(base, conditions=self.conditions, target=self.target)


def shrink(
    reproduction: Reproduction,
    layout: Layout,
    trials: Trials,
    progress: ProgressReporter,
    stated: Sequence[str] = (),
    resume: Spans | None = None,
) -> Shrunk:
    """Returns the smallest failing batch: the best so far, if it is stopped or too flaky.

    `stated` holds the user's own axes, and `resume` the best of an earlier attempt, to try first.
    """
    trials = replace(trials, conditions=reproduction.conditions, target=reproduction.target)
    shrinker, is_complete = _Shrinker(trials, layout, progress, resume or {}), False
    with contextlib.suppress(Stopped):
        is_complete = shrinker.run(stated, reproduction.also_passed)
    return shrinker.result(is_complete)


class _Shrinker:
    """The state of one search. Invariant: `search.best` fails under `trials`."""

    def __init__(
        self, trials: Trials, layout: Layout, progress: ProgressReporter, resume: Spans
    ) -> None:
        self.trials, self.layout, self.progress, self.resume = trials, layout, progress, resume
        self.rate, self.needs_seed, self.has_finished = 1.0, False, False
        self.outcomes: dict[Candidate, Outcome] = {(): self.target.original}  # of failing ones
        self.others = dict.fromkeys(self.target.other_failures())
        self.search = Search(
            self._trial,
            lambda candidate: self.layout.elements(candidate),
            lambda candidate: self.layout.settle(candidate),
            trials.stopped,
            lambda: self._show("shrinking"),
            only_sizes_matter=not (self.target.traced and self.target.traced.inputs),
            is_monotone=self.target.grows_with_size,
            count_reached=lambda: next((x.run for x in self.outcome.violations[:1]), 0),
        )

    @property
    def target(self) -> Target:
        assert self.trials.target
        return self.trials.target

    @property
    def outcome(self) -> Outcome:
        """The run of the best candidate, which may have gained uncut axes since."""
        best = self.search.best
        starts = (best[:count] for count in range(len(best), -1, -1))
        return next(self.outcomes[start] for start in starts if start in self.outcomes)

    def run(self, stated: Sequence[str], may_be_flaky: bool) -> bool:
        """Returns whether the search ran to its end."""
        violations = self.target.original.violations
        cells = (each.cells if each.verbatim else each.lookalikes for each in violations)
        offenders = {path for each in cells for path, _ in each}
        dependents = likely_dependents(self.layout.root, offenders)
        if stated and not self.layout.axes:
            self.layout = stated_axes(self.layout, stated, dependents)
        self._add_new_axes()
        if may_be_flaky and self._measure_rate() < flakiness.LEAST_RATE:
            return False
        if self.layout.axes:
            self._minimise()
        else:
            # Outer axes first, so that only the items of a list that stay are looked into.
            for depth in range(1 + max(len(node.within) for node in self.layout.nodes.values())):
                self._show("finding axes")
                evidence, best = self.target.evidence(self.outcome), self.search.best
                self.layout = find_axes(self.layout, best, evidence, depth, dependents, self._probe)
                self._add_new_axes()
                self._minimise()
        self._prefer_longest_row()
        if self.rate == 1 and flakiness.LEAST_RATE <= self._measure_rate() < 1:
            self.search.forget()  # a single pass proved nothing
            self._minimise()
        if self.outcome.draws and self.rate == 1:
            self._try_other_seeds()
        return True

    def result(self, is_complete: bool) -> Shrunk:
        return Shrunk(
            self.target,
            self.trials.conditions,
            self.layout,
            self.search.best,
            self.outcome,
            is_complete,
            self.rate,
            self.needs_seed,
            tuple(self.search.passing()),
            tuple(self.others),
            self.trials.replays.runner.restarts,
        )

    def _add_new_axes(self) -> None:
        """Gives `search.best` an entry for each axis of the layout, as later stages expect."""
        search, layout = self.search, self.layout
        new = range(len(search.best), len(layout.axes))
        search.add_axes(Extent(layout.axes[number].size, self._floor(number)) for number in new)

    def _minimise(self) -> None:
        search = self.search
        search.accepts(self._resumed())
        follow(search, *hints(self.outcome, self.layout, search.best))
        minimise(search)

    def _floor(self, axis: int) -> int:
        size, traced = self.layout.axes[axis].size, self.target.traced
        is_table = traced and self.target.keeps_limit and size == traced.violation.valid[1] + 1
        if traced and is_table and axis not in self.layout.indices_at(traced.cells[0]):
            return size  # the table of a bare operator stays whole
        return self.layout.floor(axis)

    def _prefer_longest_row(self) -> None:
        """Swaps a row that fails only through its padding for the one that set the width."""
        search, batch = self.search, self.layout.batch_axis
        if batch is None or len(search.best[batch]) != 1:
            return
        for axis, kept in enumerate(search.best):
            lengths = real_lengths(self.layout, axis) if len(kept) > 1 else None
            if lengths and lengths[search.best[batch][0]] < len(kept) <= max(lengths):
                candidate = search.varied({batch: Kept.of([lengths.index(max(lengths))])})
                if search.judge(candidate) is Verdict.FAILS:
                    search.restart_from(candidate)
                    minimise(search)
                    return

    def _resumed(self) -> dict[int, Kept]:
        """Returns an earlier attempt's best. It is tried like any other, so it can do no harm."""
        return {
            number: Kept.joining(sorted(spans)) & self.search.best[number]
            for number, axis in enumerate(self.layout.axes)
            if (spans := self.resume.get(axis.key)) is not None
        }

    def _trial(self, candidate: Candidate) -> Verdict:
        self.progress.count_trial()
        verdict, outcome = self.trials.judge(self.layout.plan(candidate))
        if verdict is Verdict.INVALID and self._runs_whole_batch_on(outcome):
            verdict = self.target.verdict(outcome)
        if self.target.is_outdone_by(outcome):
            log.debug("a cut batch ends with a real error, which is followed from here on")
            target = replace(Target.of(outcome), is_of_whole_batch=False)
            self.trials, verdict = replace(self.trials, target=target), Verdict.FAILS
            self.search.forget()
        why = self.target.difference(outcome) if verdict is Verdict.INVALID else None
        log.debug("%s: %s", self._described(candidate), f"invalid, {why}" if why else verdict.value)
        if verdict is Verdict.FAILS:
            self.outcomes[candidate] = outcome
            self.trials = replace(self.trials, target=self.target.narrowed_to(outcome))
        elif (other := self.target.other_failure_in(outcome)) and len(self.others) < MAX_OTHERS:
            self.others.setdefault(other)
        return verdict

    def _probe(self, plan: Plan) -> Evidence:
        outcome = self.trials.run(plan)
        self._runs_whole_batch_on(outcome)
        return self.target.evidence(outcome)

    def _runs_whole_batch_on(self, outcome: Outcome) -> bool:
        """Replays the whole batch to its end, if it may share a failure that a cut one has met."""
        target = self.target
        self.has_finished |= outcome.finished
        # Once a cut batch has run to the end, an error of shapes is of a cut's own making.
        violated = [each.violation.failure for each in outcome.violations]
        met = violated if self.has_finished else outcome.failures
        if not target.original.was_cut_short or target.tolerated.issuperset(met):
            return False
        whole = replace(self.trials, target=None).run(Plan())
        if whole.failures[:1] != [target.failure]:
            whole = replace(target.original, was_cut_short=False)  # it is not worth another try
        self.trials, self.outcomes[()] = replace(self.trials, target=Target.of(whole)), whole
        self.others |= dict.fromkeys(self.target.other_failures())
        return True

    def _measure_rate(self) -> float:
        best = self.search.best
        at_floor = bool(best) and all(len(kept) <= 1 for kept in best)
        self.rate = flakiness.failure_rate(self.trials, self.layout.plan(best), at_floor)
        self.trials = self.trials.under(repeats=flakiness.repeats_for(self.rate))
        if self.rate < 1:
            log.debug("it fails on %.0f%% of runs", 100 * self.rate)
        return self.rate

    def _try_other_seeds(self) -> None:
        """Looks for seeds under which smaller batches fail, since a cut changes what is drawn."""
        search, end = self.search, time.monotonic() + RESEED_SECONDS
        self.needs_seed = flakiness.needs_its_seed(self.trials, self.layout.plan(search.best))
        before = None
        while search.best != before:  # under a new seed, the search may lengthen an axis again
            before = search.best
            for axis in range(len(search.best)):
                for count in dict.fromkeys((1, len(search.best[axis]) // 2)):
                    if 0 < count < len(search.best[axis]) and time.monotonic() < end:
                        candidate = search.varied({axis: window(search, axis, count)})
                        self._reseed(candidate, (end - time.monotonic()) * 0.75)

    def _reseed(self, candidate: Candidate, seconds: float) -> None:
        plan = self.layout.plan(candidate)
        verdict, outcome = self.trials.judge(plan)
        if verdict is not Verdict.PASSES or outcome.draws == self.outcome.draws:
            return
        most = MANY_SEEDS if self.needs_seed else FEW_SEEDS
        if (seed := flakiness.failing_seed(self.trials, plan, most, seconds)) is not None:
            log.debug("%s: fails under the seed %d", self._described(candidate), seed)
            # The run comes first: if it is stopped, the old best and the old seed both stand.
            self.outcomes[candidate] = self.trials.under(seed=seed).run(plan)
            self.trials, self.needs_seed = self.trials.under(seed=seed), True
            self.search.restart_from(candidate)
            minimise(self.search)

    def _show(self, phase: str) -> None:
        self.progress.show(phase, self.layout, self.search.best)

    def _described(self, candidate: Candidate) -> str:
        pairs = zip(self.layout.axes, candidate, strict=False)
        return ", ".join(f"{axis.name} {len(kept)} of {axis.size}" for axis, kept in pairs)
