"""Builds the report from what the stages returned. It runs nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from badbatch.diagnosis.cause import cause
from badbatch.diagnosis.fixes import likely_fix
from badbatch.diagnosis.logs import compare
from badbatch.diagnosis.offenders import offenders
from badbatch.engine import flakiness
from badbatch.engine.confirm import Confirmed
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.load import Job
from badbatch.engine.reproduce import NotReproduced
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Replays
from badbatch.failure import Failure, Kind
from badbatch.report import Elements, Report, Shape

MAX_SHAPES = 200


@dataclass(frozen=True)
class TooFlaky:
    failure: Failure
    rate: float


@dataclass(frozen=True)
class Analysis:
    """What came of the stages that replay the step, and what they cost."""

    job: Job  # with the device that it ended on
    result: Diagnosis | TooFlaky | NotReproduced
    replays: Replays
    trials: int
    history: tuple[tuple[int, int], ...]


def report_of(analysis: Analysis) -> Report:
    """Returns the report as it stands before the pytest file has run."""
    job, result = analysis.job, analysis.result
    if isinstance(result, Diagnosis):
        return _shrunk(analysis, result)
    if isinstance(result, TooFlaky):
        text = f"It fails on under {flakiness.LEAST_RATE:.0%} of runs, which is too few to shrink."
        notes = ["Make it fail more often, for example with a `step` that repeats the call."]
    else:
        text = f"The step ran {result.runs} times on {job.device.name}, and never failed."
        notes = list(_what_to_try(job))
    elements = job.layout.elements(())
    return Report(
        outcome="too_flaky" if isinstance(result, TooFlaky) else "not_reproduced",
        device=job.device.name,
        failure=result.failure if isinstance(result, TooFlaky) else None,
        cause=text,
        rate=result.rate if isinstance(result, TooFlaky) else None,
        elements=Elements(before=elements, after=elements),
        trials=analysis.trials,
        checks=max(0, analysis.replays.count - analysis.trials),
        restarts=analysis.replays.runner.restarts,
        seconds=0,
        notes=[*_setup_notes(analysis), *notes],
    )


def _shrunk(analysis: Analysis, diagnosis: Diagnosis) -> Report:
    job, shrunk, facts = analysis.job, diagnosis.shrunk, diagnosis.facts
    target, layout = shrunk.target, shrunk.layout
    matches_log, log_notes = None, []
    if job.log:
        violation = target.traced.violation if target.traced else None
        matches_log, *log_notes = compare(job.log, target.failure, violation)
    is_observed = isinstance(diagnosis.confirmation, Confirmed) or not target.traced
    return Report(
        outcome="shrunk",
        evidence="observed" if is_observed else "predicted",
        device=job.device.name,
        failure=target.failure,
        cause=cause(facts),
        offenders=offenders(facts),
        control=diagnosis.control and diagnosis.control.text,
        likely_fix=likely_fix(facts),
        values_that_matter=list(facts.matter),
        matches_log=matches_log,
        rate=None if shrunk.rate == 1 else round(shrunk.rate, 3),
        shapes=list(islice(_shapes(shrunk), MAX_SHAPES)),
        axes=list(layout.describe(shrunk.best)),
        elements=Elements(before=layout.elements(()), after=layout.elements(shrunk.best)),
        minimal=shrunk.is_complete,
        history=list(analysis.history),
        trials=analysis.trials,
        checks=max(0, analysis.replays.count - analysis.trials),
        restarts=shrunk.restarts,
        seconds=0,
        other_failures=list(shrunk.other_failures),
        notes=[*_setup_notes(analysis), *log_notes, *_caveats(job, diagnosis)],
    )


def _shapes(shrunk: Shrunk) -> Iterator[Shape]:
    layout, plan = shrunk.layout, shrunk.plan
    for node in layout.nodes.values():
        if node.shape and layout.is_alive(node.path, plan):
            after = [len(plan.along(node, dim)) for dim in range(len(node.shape))]
            yield Shape(path=node.path, before=list(node.shape), after=after)


def _setup_notes(analysis: Analysis) -> Iterator[str]:
    if reason := analysis.job.device.why_not_gpu:
        yield f"The replay ran on the CPU. {reason}"
    elif analysis.replays.written_for_cpu:
        yield (
            "The step creates tensors on the host and mixes them with those on the GPU. "
            "The replay moved them to the GPU."
        )
    yield from analysis.job.bundle.notes


def _what_to_try(job: Job) -> Iterator[str]:
    step = job.bundle.step
    if not (step.has("loss_fn") or step.has("step")):
        yield "A bad label fails in the loss: add `targets` and `loss_fn` to the bundle."
    if not step.backward:
        yield "If the run died in backward, add `backward: True` to the bundle."
    if not job.log:
        yield "Add the error's text with `--log`: some limits hold only in old releases."
    if job.device.type == "cpu" and not job.device.why_not_gpu:
        yield "Replay on a GPU with `--device cuda`: a CPU sees only what a rule covers."
    yield "CUDA reports errors late, so try the batch before this one."


def _caveats(job: Job, diagnosis: Diagnosis) -> Iterator[str]:
    shrunk = diagnosis.shrunk
    if not diagnosis.is_complete:
        yield "The time ran out before all checks of the result had run."
    if not shrunk.is_complete:
        ended = "was stopped" if diagnosis.was_interrupted else "ran out of budget"
        yield f"The search {ended}, so a smaller batch may fail too."
    if shrunk.target.failure.kind == Kind.HANG:
        yield "A replay may take a quarter of the budget. If the step is only slow, raise it."
    if shrunk.target.traced and shrunk.target.traced.violation.doubtful:
        yield "This rule is in doubt: some releases of PyTorch may accept the call."
    if not shrunk.conditions.guard:
        yield "The failure did not show as the guard saw it, so the search ran without it."
    if shrunk.needs_seed:
        yield "The failure depends on random numbers. minimal.pt holds a state that fails."
    if job.request.options.redact:
        values = ", ".join(diagnosis.facts.matter) or "no tensor"
        yield (
            f"Redacted: minimal.pt keeps values of {values}, and all shapes, text, plain options "
            "and weights. The reports name the offending values."
        )
