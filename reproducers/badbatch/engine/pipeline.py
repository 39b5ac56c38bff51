"""From a bundle to a report: load, reproduce, shrink, confirm, diagnose, hand over."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from badbatch import gpus
from badbatch.axes.cut import Plan, count_elements
from badbatch.axes.dims import stated_axes
from badbatch.axes.layout import Layout
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.load import load
from badbatch.diagnosis.logs import compare
from badbatch.emit.markdown import markdown
from badbatch.engine import chance
from badbatch.engine.conclusion import conclude, confirmed
from badbatch.engine.reduction import Reduction
from badbatch.engine.trials import Trials
from badbatch.engine.workplace import Workplace, prepared_output, refuse_broken_setup, replayer_for
from badbatch.engine.write import Handover
from badbatch.errors import BadInput
from badbatch.hooks.redirect import Redirect
from badbatch.log import Log, read_log
from badbatch.replay import device as devices
from badbatch.replay.device import Device
from badbatch.replay.process import CannotStart
from badbatch.report import REPORT_JSON, REPORT_MARKDOWN, Elements, Progress, Report
from badbatch.request import Request
from badbatch.search.search import Candidate, Stopped, Verdict
from badbatch.user_code import install

LEAST_HANG_SECONDS = 10.0  # the first replay may take a quarter of the budget, or this long
PROGRESS_SECONDS = 0.1


def shrink(request: Request, place: Workplace, on_progress: Callable[[Progress], None]) -> Report:
    start = time.monotonic()
    on_progress(Progress(phase="loading"))
    device = devices.choose(request.options.device)
    device.hide_others()
    log = read_log(request.log) if request.log else None
    install.install(request.code, place.scratch)
    bundle = load(request, Redirect(device.local_name, keep_on_host=True))
    layout = Layout.of(bundle.step.batch_tree())
    stated_axes(layout, request.options.axis, ())  # a typing error should not wait for a replay
    out = prepared_output(request)
    place.clock.start(request.options.budget)

    def run_on(device: Device) -> Report:
        device.hide_others()
        with contextlib.closing(replayer_for(request, bundle, device, log, place)) as replayer:
            timeout = max(LEAST_HANG_SECONDS, request.options.budget / 4)
            trials = Trials(
                replayer, device.type == "cpu", timeout, lambda: place.clock.interrupted
            )
            return _Job(request, place, bundle, layout, log, device, trials, on_progress).run()

    try:
        report = run_on(device)
    except _NeedsCpu as reason:
        report = run_on(devices.cpu(str(reason)))
    except CannotStart as error:
        if device.type == "cpu":
            raise
        report = run_on(_cpu_instead(device, error, request))
    report = report.model_copy(update={"seconds": round(time.monotonic() - start, 3)})
    (out / REPORT_JSON).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (out / REPORT_MARKDOWN).write_text(markdown(report), encoding="utf-8")
    return report


class _NeedsCpu(Exception):
    """The step fails on the GPU only because we put it there."""


def _cpu_instead(gpu: Device, error: CannotStart, request: Request) -> Device:
    """Returns the CPU under `auto`, with the reason. A GPU that was asked for raises instead."""
    index = 0  # of the only GPU that is still visible
    if devices.error_kind(error.reason) != "out_of_memory" and (complaint := gpus.try_gpu(index)):
        cause, remedy = gpus.cause_and_remedy(complaint)
        if request.options.device != "auto":
            raise BadInput("no_device", f"{gpu.name} cannot be used. {cause}", remedy) from error
        return devices.cpu(f"{gpu.name} cannot be used. {cause} {remedy}")
    if request.options.device != "auto":
        raise error
    return devices.cpu(f"The model cannot be put on {gpu.name}: {error.reason.partition('. ')[0]}.")


@dataclass
class _Job:
    request: Request
    place: Workplace
    bundle: Bundle
    layout: Layout
    log: Log | None
    device: Device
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
        fields, findings = conclude(self.bundle.step, reduction, bare, options.redact, clock)
        trials.stopped = clock.all_is_over
        if self.log:
            bug = reduction.bug
            violation = bug.traced.violation if bug.traced else None
            fields["matches_log"], note = compare(self.log, bug.failure, violation)
            fields["notes"].insert(0, note)
        report = self._report("shrunk", restarts=restarts, history=self._history, **fields)
        self._show("testing", reduction)
        trials.replayer.close()  # its memory, and its device, are the test's now
        out, place, fixed = Path(self.request.out), self.place, options.expect == "fixed"
        handover = Handover(
            self.bundle,
            self.device,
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
        raised = bug.original.raised
        if self.device.type == "cuda" and raised and devices.mixes_devices(raised.failure.message):
            at = f" at {raised.failure.line}" if raised.failure.line else ""
            raise _NeedsCpu(f"On {self.device.name} the step mixes host and GPU tensors{at}.")
        refuse_broken_setup(self.bundle.step, bug)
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
        step, notes = self.bundle.step, []
        if not (step.has("loss_fn") or step.has("step")):
            notes.append(
                "A bad label fails in the loss: add `targets` and `loss_fn` to the bundle."
            )
        if not step.backward:
            notes.append("If the run died in backward, add `backward: True` to the bundle.")
        if not self.log:
            notes.append(
                "Add the error's text with `--log`: some limits hold only in old releases."
            )
        if self.device.type == "cpu" and not self.device.why_not_gpu:
            notes.append(
                "Replay on a GPU with `--device cuda`: a CPU sees only what a rule covers."
            )
        notes.append("CUDA reports errors late, so try the batch before this one.")
        cause = f"The step ran {self.trials.replays} times on {self.device.name}, and never failed."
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
                "device": self.device.name,
                "elements": Elements(before=self._elements, after=self._elements),
                "trials": self.tried,
                "checks": max(0, self.trials.replays - self.tried),
                "restarts": self.trials.replayer.restarts,
                "seconds": 0,
                "notes": [*self._device_notes(), *self.bundle.notes, *notes],
                **fields,
            }
        )

    def _device_notes(self) -> list[str]:
        if self.device.why_not_gpu:
            return [f"The replay ran on the CPU. {self.device.why_not_gpu}"]
        if self.trials.written_for_cpu:
            return [
                "The step creates tensors on the host and mixes them with those on the GPU. "
                "The replay moved them to the GPU."
            ]
        return []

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
