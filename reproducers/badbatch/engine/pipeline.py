"""A job as a line of stages: load, reproduce, shrink, confirm, diagnose, audit and write.

Each stage is a function that returns a frozen value, and none changes another's.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from badbatch.batch.cut import Plan
from badbatch.contract.failure import Kind
from badbatch.contract.report import Progress, Report
from badbatch.contract.request import Request
from badbatch.engine import flakiness, runners
from badbatch.engine.audit.stage import Audited, audit
from badbatch.engine.confirm import Confirmation, Refuted, confirm
from badbatch.engine.deadline import Deadline
from badbatch.engine.diagnose import diagnose
from badbatch.engine.first_cause import first_cause
from badbatch.engine.load import Job, load
from badbatch.engine.progress import ProgressReporter
from badbatch.engine.reporting import Analysis, TooFlaky
from badbatch.engine.reproduce import (
    BrokenSetup,
    MixesDevices,
    NotReproduced,
    Reproduction,
    reproduce,
)
from badbatch.engine.result_files import blaming_a_full_disk
from badbatch.engine.shrink import Shrunk, shrink
from badbatch.engine.target import Target
from badbatch.engine.tester import Tester
from badbatch.engine.trials import Replays, Runner, Trials
from badbatch.engine.write import write
from badbatch.replay import device as devices
from badbatch.replay.process import CannotStart
from badbatch.replay.requests import Conditions
from badbatch.search.search import Stopped

log = logging.getLogger(__name__)

LEAST_HANG_SECONDS = 10.0  # the first replay may take a quarter of the budget, or this long


@dataclass(frozen=True)
class Resources:
    """What the engine has made ready before a request arrives."""

    scratch: Path
    deadline: Deadline
    tester: Tester
    threads: int  # for a trial process


def run_job(request: Request, ready: Resources, send: Callable[[Progress], None]) -> Report:
    """Takes a request to its report, and leaves the result files in `request.out`."""
    started = time.monotonic()
    send(Progress(phase="loading"))
    with ready.tester.importing_along():
        job = load(request, ready.scratch)
    Path(request.out).mkdir(exist_ok=True)
    ready.deadline.start(request.options.budget)
    start = functools.partial(runners.process_runner, threads=ready.threads, tester=ready.tester)
    with job.files.being_mapped():
        analysis = analyse(job, start, ready.deadline, send)
    with blaming_a_full_disk():
        return write(analysis, ready.tester, ready.scratch, ready.deadline, started)


def analyse(
    job: Job,
    start_runner: Callable[[Job], Runner],
    deadline: Deadline,
    send: Callable[[Progress], None],
) -> Analysis:
    """Runs the stages that replay the step: on the job's device, or failing that on the CPU."""
    progress = ProgressReporter(send, job.layout.elements(()))
    timeout = max(LEAST_HANG_SECONDS, job.request.options.budget / 4)
    try:
        # The runner ends here, since the pytest file will need its memory and its device.
        with contextlib.closing(start_runner(job)) as runner:
            runner.on_early = lambda early: progress.tell_cause(first_cause(job, Target.of(early)))
            replays = Replays(runner, job.device.type == "cpu", timeout, job.secrets, job.files)
            result = _stages(job, replays, deadline, progress)
    except CannotStart as error:
        if job.device.type == "cpu":
            raise
        cpu = runners.cpu_instead(job, error)
    else:
        if isinstance(result, NotReproduced) and (compiled := _compiled(job)):
            log.debug("the step passes eagerly, so it is replayed compiled")
            return analyse(compiled, start_runner, deadline, send)
        if not isinstance(result, MixesDevices):
            return Analysis(job, result, replays, progress.trials, tuple(progress.history))
        at = f" at {result.line}" if result.line else ""
        cpu = devices.cpu(f"On {job.device.name} the step mixes host and GPU tensors{at}.")
    log.debug("the job moves to the CPU: %s", cpu.why_not_gpu)
    return analyse(replace(job, device=cpu), start_runner, deadline, send)


def _compiled(job: Job) -> Job | None:
    """Returns the job with its step compiled as it was, unless nothing was, or that is this one."""
    step = job.bundle.step
    if step.runs_compiled or not step.has("compiled"):
        return None
    return replace(job, bundle=replace(job.bundle, step=replace(step, runs_compiled=True)))


def _stages(
    job: Job, replays: Replays, deadline: Deadline, progress: ProgressReporter
) -> Audited | TooFlaky | NotReproduced | MixesDevices:
    conditions = Conditions(guard=not job.bundle.step.runs_compiled)  # it would break up the graph
    first = Trials(replays, lambda: deadline.interrupted, conditions)
    reproduction = reproduce(job.bundle, first)
    if isinstance(reproduction, BrokenSetup):
        raise reproduction.error
    if not isinstance(reproduction, Reproduction):
        return reproduction

    progress.tell_cause(first_cause(job, reproduction.target))
    searching = Trials(replays, deadline.search_is_over)
    axes, resume = job.request.options.axis, job.request.resume
    shrunk = shrink(reproduction, job.layout, searching, progress, axes, resume)
    if shrunk.rate < flakiness.LEAST_RATE:
        return TooFlaky(shrunk.target.failure, shrunk.rate)

    confirming = Trials(replays, deadline.all_is_over)
    confirmation: Confirmation = confirm(shrunk, confirming)
    if second := _second_search(job, shrunk, confirmation, searching, progress):
        shrunk, confirmation = second, confirm(second, confirming)
    if isinstance(confirmation, Refuted) and _is_only_slowed(shrunk, confirming):
        return NotReproduced(1, shrunk.target.failure)

    progress.show("diagnosing", shrunk.layout, shrunk.best)
    diagnosis = diagnose(job, shrunk, confirmation, replays, deadline)
    audited = audit(diagnosis, replays, deadline, job.capture.culprit)
    progress.show("testing", shrunk.layout, shrunk.best)
    return audited


def _is_only_slowed(shrunk: Shrunk, trials: Trials) -> bool:
    """Returns whether the failure is a timeout, and the whole batch passes without our checks."""
    if not (shrunk.target.failure.kind == Kind.HANG and shrunk.conditions.guard):
        return False
    with contextlib.suppress(Stopped):
        return not trials.under(guard=False, seed=shrunk.conditions.seed).run(Plan()).failures
    return False


def _second_search(
    job: Job, first: Shrunk, confirmation: Confirmation, trials: Trials, progress: ProgressReporter
) -> Shrunk | None:
    """Searches again if the first result was refuted, and other conditions may give a true one."""
    if not (isinstance(confirmation, Refuted) and confirmation.retry) or trials.stopped():
        return None
    log.debug("the result was refuted, so the search runs again under %s", confirmation.retry)
    trials.replays.runner.close()
    try:
        reproduction = reproduce(job.bundle, replace(trials, conditions=confirmation.retry))
    except Stopped:
        return None
    if not isinstance(reproduction, Reproduction):
        return None
    # Axes found in a process that kept state are suspect, and without the guard few can be found.
    layout = job.layout if confirmation.retry.new_process else first.layout
    return shrink(reproduction, layout, trials, progress, job.request.options.axis)
