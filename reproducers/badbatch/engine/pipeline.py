"""From a bundle to a report: load, reproduce, shrink, confirm, diagnose, hand over."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from badbatch.axes.cut import Plan, count_elements
from badbatch.axes.dims import stated_axes
from badbatch.axes.layout import Layout
from badbatch.axes.tree import parse
from badbatch.bundle import code
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.load import load
from badbatch.diagnosis.logs import compare
from badbatch.emit.markdown import markdown
from badbatch.engine import chance
from badbatch.engine.conclusion import conclude, confirmed
from badbatch.engine.handover import Handover
from badbatch.engine.reduction import Reduction
from badbatch.engine.trials import Trials
from badbatch.engine.workplace import Workplace, prepared_output, refuse_broken_setup, replayer_for
from badbatch.log import Log, read_log
from badbatch.replay import device as devices
from badbatch.report import REPORT_JSON, REPORT_MARKDOWN, Elements, Progress, Report
from badbatch.request import Request
from badbatch.search.search import Candidate, Stopped, Verdict

LEAST_HANG_SECONDS = 10.0  # the first replay may take a quarter of the budget, or this long
PROGRESS_SECONDS = 0.1


def shrink(request: Request, place: Workplace, on_progress: Callable[[Progress], None]) -> Report:
    start = time.monotonic()
    on_progress(Progress(phase="loading"))
    device = devices.choose(request.options.device)
    log = read_log(request.log) if request.log else None
    code.install(request.code, place.scratch)
    bundle = load(request, device)
    layout = Layout.of(parse(bundle.batch, bundle.calling == "args"))
    stated_axes(layout, request.options.axis, ())  # a typing error should not wait for a replay
    out = prepared_output(request)
    place.clock.start(request.options.budget)
    with contextlib.closing(replayer_for(request, bundle, device, log, place)) as replayer:
        timeout = max(LEAST_HANG_SECONDS, request.options.budget / 4)
        trials = Trials(replayer, device.type == "cpu", timeout, lambda: place.clock.interrupted)
        report = _Job(request, place, bundle, layout, log, str(device), trials, on_progress).run()
    report = report.model_copy(update={"seconds": round(time.monotonic() - start, 3)})
    (out / REPORT_JSON).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (out / REPORT_MARKDOWN).write_text(markdown(report), encoding="utf-8")
    return report


@dataclass
class _Job:
    request: Request
    place: Workplace
    bundle: Bundle
    layout: Layout
    log: Log | None
    device: str
    trials: Trials
    on_progress: Callable[[Progress], None]
    tried: int = 1  # the first replay, and the candidates of searches that have ended
    _shown: tuple[str, Candidate, float] = ("", (), 0)
    _history: list[tuple[int, int]] = field(default_factory=list)

    def run(self) -> Report:
        trials, clock, options = self.trials, self.place.clock, self.request.options
        self._history.append((1, self._elements))
        self.on_progress(Progress(phase="replaying", elements=self._elements))
        if (reduction := self._reduce(self.layout)) is None:
            return self._not_reproduced()
        if reduction.rate < chance.LEAST_RATE:
            return self._too_flaky(reduction)
        restarts, bare = trials.replayer.restarts, None
        with contextlib.suppress(Stopped):
            bare = confirmed(reduction)
            if not bare and not clock.search_is_over() and (again := self._again(reduction)):
                reduction, restarts = again, trials.replayer.restarts
                bare = confirmed(reduction)
        self._show("diagnosing", reduction)
        trials.stopped = clock.diagnosis_is_over
        fields, findings = conclude(self.bundle, reduction, bare, options.redact, clock)
        trials.stopped = clock.all_is_over
        if self.log:
            bug = reduction.bug
            violation = bug.offence.violation if bug.offence else None
            fields["matches_log"], note = compare(self.log, bug.failure, violation)
            fields["notes"].insert(0, note)
        report = self._report("shrunk", restarts=restarts, history=self._history, **fields)
        self._show("testing", reduction)
        trials.replayer.close()  # its memory, and its device, are the test's now
        out, place, fixed = Path(self.request.out), self.place, options.expect == "fixed"
        handover = Handover(
            self.bundle,
            reduction,
            findings,
            out,
            place.scratch,
            place.tester,
            fixed,
            options.redact,
        )
        return handover.write(report)

    def _reduce(self, layout: Layout) -> Reduction | None:
        trials, replays = self.trials, self.trials.replays
        trials.bug, trials.repeats = None, 1
        if (bug := chance.reproduce(trials)) is None:
            return None
        refuse_broken_setup(self.bundle, bug)
        trials.bug, trials.stopped = bug, self.place.clock.search_is_over
        reduction = Reduction(trials, bug, layout, self._show, self.request.resume or {})
        reduction.run(
            self.request.options.axis, trials.replays > replays + 1 + trials.conditions.trace_nan
        )
        self.tried, reduction.search.trials = self.tried + reduction.search.trials, 0
        trials.stopped = self.place.clock.all_is_over
        return reduction

    def _again(self, first: Reduction) -> Reduction | None:
        """The result did not fail by itself. Searches anew if a better one can be had."""
        trials = self.trials
        before = trials.conditions, trials.bug, trials.repeats
        if trials.judge(first.plan, patient=True)[0] is not Verdict.FAILS:
            trials.fresh = True  # it needed something that an earlier trial left behind
        elif trials.conditions.guard and trials.run(Plan(), guard=False).failures:
            trials.conditions = replace(trials.conditions, guard=False, trace_nan=False)
        else:
            return None
        trials.replayer.close()
        second = None
        try:
            # Axes found in a spoiled process are suspect, and without the guard few can be found.
            second = self._reduce(self.layout if trials.fresh else first.layout)
        finally:
            if second is None:
                trials.conditions, trials.bug, trials.repeats = before
        return second

    def _not_reproduced(self) -> Report:
        stored, notes = self.bundle.stored, []
        if "loss_fn" not in stored and not stored.get("step"):
            notes.append(
                "A bad label fails in the loss: add `targets` and `loss_fn` to the bundle."
            )
        if not stored.get("backward"):
            notes.append("If the run died in backward, add `backward: True` to the bundle.")
        if not self.log:
            notes.append(
                "Add the error's text with `--log`: some limits hold only in old releases."
            )
        if self.device == "cpu":
            notes.append(
                "Replay on a GPU with `--device cuda`: a CPU sees only what a rule covers."
            )
        notes.append("CUDA reports errors late, so try the batch before this one.")
        cause = f"The step ran {self.trials.replays} times on {self.device}, and never failed."
        return self._report("not_reproduced", cause=cause, notes=notes)

    def _too_flaky(self, reduction: Reduction) -> Report:
        return self._report(
            "too_flaky",
            cause=f"It fails on under {chance.LEAST_RATE:.0%} of runs, which is too few to shrink.",
            failure=reduction.bug.failure,
            rate=reduction.rate,
            notes=["Make it fail more often, for example with a `step` that repeats the call."],
        )

    def _report(self, outcome: Any, notes: list[str], **fields: Any) -> Report:
        return Report.model_validate(
            {
                "outcome": outcome,
                "device": self.device,
                "elements": Elements(before=self._elements, after=self._elements),
                "trials": self.tried,
                "checks": max(0, self.trials.replays - self.tried),
                "restarts": self.trials.replayer.restarts,
                "seconds": 0,
                "notes": [*self.bundle.notes, *notes],
                **fields,
            }
        )

    @functools.cached_property
    def _elements(self) -> int:
        return count_elements(self.layout.root, Plan())

    def _show(self, phase: str, reduction: Reduction) -> None:
        trials, (shown, best, at) = self.tried + reduction.search.trials, self._shown
        gained = reduction.search.best != best
        if gained or phase != shown or time.monotonic() > at + PROGRESS_SECONDS:
            self._shown = phase, reduction.search.best, time.monotonic()
            elements = reduction.layout.elements(reduction.search.best)
            if elements != self._history[-1][1]:
                self._history.append((trials, elements))
            self.on_progress(
                Progress(phase=phase, trials=trials, elements=elements, best=reduction.checkpoint)
            )
