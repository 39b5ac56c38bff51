"""Joins the axes, the search and the trials, and drives them to the smallest failing batch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from badbatch.axes.cut import Plan
from badbatch.axes.dependent_fields import likely_dependents
from badbatch.axes.dims import stated_axes
from badbatch.axes.discover import Evidence, find_axes
from badbatch.axes.layout import Layout
from badbatch.engine import chance
from badbatch.engine.hints import hints
from badbatch.engine.target import Target
from badbatch.engine.trials import Trials
from badbatch.replay.outcome import Outcome
from badbatch.search.kept import Kept
from badbatch.search.passes import follow, minimise, window
from badbatch.search.search import Candidate, Extent, Search, Stopped, Verdict

Spans = dict[str, list[tuple[int, int]]]

RESEED_SECONDS = 20.0
MANY_SEEDS, FEW_SEEDS = 20_000, 20


@dataclass
class Reduction:
    """Invariant: `plan` fails with `bug` under the trials' conditions, whenever it is read."""

    trials: Trials
    bug: Target
    layout: Layout
    on_progress: Callable[[str, "Reduction"], None]
    resume: Spans = field(default_factory=dict)  # the best of an earlier run, to try first
    minimal: bool = False
    rate: float = 1.0
    needs_seed: bool = False
    _outcomes: dict[Candidate, Outcome] = field(default_factory=dict)  # of failing candidates

    def __post_init__(self) -> None:
        traced = self.bug.traced
        self.search = Search(
            self._trial,
            lambda candidate: self.layout.elements(candidate),
            lambda candidate: self.layout.settle(candidate),
            self.trials.stopped,
            lambda: self.on_progress("shrinking", self),
            only_sizes_matter=not (traced and traced.inputs),
        )
        self._outcomes[()] = self.bug.original

    @property
    def plan(self) -> Plan:
        return self.layout.plan(self.search.best)

    @property
    def outcome(self) -> Outcome:
        """Of the best candidate, which may have gained whole axes since it ran."""
        best = self.search.best
        starts = (best[:count] for count in range(len(best), -1, -1))
        return next(self._outcomes[start] for start in starts if start in self._outcomes)

    @property
    def checkpoint(self) -> Spans | None:
        """None until something is cut, so that it does not replace an earlier run's."""
        pairs = zip(self.layout.axes, self.search.best, strict=False)
        return {axis.key: list(kept.spans) for axis, kept in pairs if len(kept) < axis.size} or None

    def run(self, stated: Sequence[str], suspect_flaky: bool) -> None:
        """`stated` holds the user's own axes. Ends quietly, with the best so far, when stopped."""
        offenders = {
            path for each in self.bug.original.violations if each.verbatim for path, _ in each.cells
        }
        dependents = likely_dependents(self.layout.root, offenders)
        if stated and not self.layout.axes:
            self.layout = stated_axes(self.layout, stated, dependents)
        try:
            if suspect_flaky and self._measure_rate() < chance.LEAST_RATE:
                return
            if self.layout.axes:
                self._shrink()
            else:
                # Outer axes first, so that only the items that stay are looked into.
                for depth in range(
                    1 + max(len(node.within) for node in self.layout.nodes.values())
                ):
                    self.on_progress("finding axes", self)
                    evidence, best = self.bug.evidence(self.outcome), self.search.best
                    self.layout = find_axes(
                        self.layout, best, evidence, depth, dependents, self._probe
                    )
                    self._shrink()
            if self.rate == 1 and chance.LEAST_RATE <= self._measure_rate() < 1:
                self.search.forget()  # one pass proved nothing
                self._shrink()
            self._reseed()
            self.minimal = True
        except Stopped:
            pass

    def _shrink(self) -> None:
        search, layout = self.search, self.layout
        new = range(len(search.best), len(layout.axes))
        search.add_axes(Extent(layout.axes[number].size, layout.floor(number)) for number in new)
        search.accepts(self._resumed())
        follow(search, *hints(self.outcome, layout, search.best))
        minimise(search)

    def _resumed(self) -> dict[int, Kept]:
        """It is tried as any candidate is, so a stale or forged one can do no harm."""
        return {
            number: Kept.joining(sorted(spans)) & self.search.best[number]
            for number, axis in enumerate(self.layout.axes)
            if (spans := self.resume.get(axis.key)) is not None
        }

    def _trial(self, candidate: Candidate) -> Verdict:
        verdict, outcome = self.trials.judge(self.layout.plan(candidate))
        self.bug.note_others(outcome)
        if verdict is Verdict.FAILS:
            self._outcomes[candidate] = outcome
            self.bug.tolerated = set(outcome.failures)
        return verdict

    def _probe(self, plan: Plan) -> Evidence:
        return self.bug.evidence(self.trials.run(plan))

    def _measure_rate(self) -> float:
        at_floor = bool(self.search.best) and all(len(kept) <= 1 for kept in self.search.best)
        self.rate = chance.failure_rate(self.trials, self.plan, at_floor)
        self.trials.repeats = chance.repeats_for(self.rate)
        return self.rate

    def _reseed(self) -> None:
        """A cut that changes the draws may fail under another seed, which is then kept."""
        if not self.outcome.draws or self.rate < 1:
            return
        self.needs_seed = chance.needs_its_seed(self.trials, self.plan)
        search, end = self.search, time.monotonic() + RESEED_SECONDS
        for axis in range(len(search.best)):
            for count in dict.fromkeys((1, len(search.best[axis]) // 2)):
                if not 0 < count < len(search.best[axis]):
                    continue
                change = {axis: window(search, axis, count)}
                plan = self.layout.plan(search.varied(change))
                verdict, outcome = self.trials.judge(plan)
                if verdict is not Verdict.PASSES or outcome.draws == self.outcome.draws:
                    continue
                most = MANY_SEEDS if self.needs_seed else FEW_SEEDS
                seed = chance.failing_seed(self.trials, plan, most, (end - time.monotonic()) * 0.75)
                if seed is not None:
                    # Both change at once: the old best need not fail under the new seed.
                    self._outcomes[search.varied(change)] = self.trials.run(plan, seed=seed)
                    self.trials.conditions = replace(self.trials.conditions, seed=seed)
                    search.best, self.needs_seed = search.varied(change), True
                    search.forget()
                    minimise(search)
