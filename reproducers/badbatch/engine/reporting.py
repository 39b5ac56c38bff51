"""Builds the report from what the stages returned. It runs nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

from badbatch.batch.left_whole import left_whole
from badbatch.batch.rows import row_of
from badbatch.contract.failure import Failure, Kind
from badbatch.contract.report import Elements, Report, Sample, Shape
from badbatch.engine import flakiness
from badbatch.engine.audit.stage import Audited, Fix
from badbatch.engine.audit.upheld import Upheld
from badbatch.engine.confirm import Confirmed, Predicted, Refuted, Skipped
from badbatch.engine.diagnosis.cause import cause, unexplained
from badbatch.engine.diagnosis.chain import chain
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.diagnosis.fingerprint import fingerprint
from badbatch.engine.diagnosis.log_match import compare
from badbatch.engine.diagnosis.picture import picture
from badbatch.engine.diagnosis.samples import is_behind, led_by, samples, with_culprit
from badbatch.engine.diagnosis.stated import stated
from badbatch.engine.load import Job
from badbatch.engine.reproduce import NotReproduced
from badbatch.engine.shrink import Shrunk
from badbatch.engine.target import Target
from badbatch.engine.trials import Replays
from badbatch.output import summary
from badbatch.replay.serving import NO_CACHING

MAX_SHAPES = 200
_EVIDENCE: dict[type, Literal["observed", "predicted"]] = {
    Confirmed: "observed",
    Predicted: "predicted",
}


@dataclass(frozen=True)
class TooFlaky:
    failure: Failure
    rate: float


@dataclass(frozen=True)
class Analysis:
    """What came of the stages that replay the step, and what they cost."""

    job: Job  # with the device that it ended on
    result: Audited | TooFlaky | NotReproduced
    replays: Replays
    trials: int
    history: tuple[tuple[int, int], ...]


def report_of(analysis: Analysis) -> Report:
    """Returns the report as it stands before the pytest file has run."""
    job, result = analysis.job, analysis.result
    if isinstance(result, Audited):
        return _shrunk(analysis, result)
    if isinstance(result, TooFlaky):
        text = f"It fails on under {flakiness.LEAST_RATE:.0%} of runs, which is too few to shrink."
        notes = ["Make it fail more often, for example with a `step` that repeats the call."]
    else:
        text = f"The step ran {result.runs} times on {job.device.name}, and never failed."
        text += " It passed eagerly too." if job.bundle.step.runs_compiled else ""
        notes = list(_what_to_try(job))
        if own := result.own_error:
            text = f"The step passes on {job.device.name}, but not under badbatch's own checks."
            notes.insert(
                0,
                f"With the checks it ends in {own.kind}: {own.message[:300].rstrip('.')}. So no "
                "rule was tested. If that is a timeout, raise the budget; or else report it.",
            )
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


def _shrunk(analysis: Analysis, audited: Audited) -> Report:
    job, diagnosis, upheld = analysis.job, audited.diagnosis, audited.upheld
    shrunk, target, layout = diagnosis.shrunk, diagnosis.shrunk.target, diagnosis.shrunk.layout
    facts = replace(diagnosis.facts, failure=_placed(target))
    matches_log: bool | None = None
    log_notes: list[str] = []
    if job.log:
        violation = target.traced.violation if target.traced else None
        matches_log, *log_notes = compare(job.log, target.failure, violation)
    uncut = left_whole(layout, shrunk.best)
    found, named = upheld.offenders, job.shown_samples(_samples(job, facts, upheld))
    if found and named:  # the loader has shown which axis counts the samples
        found = found.model_copy(update={"guessed_rows": None})
    said = cause(facts, upheld.source, found.rows if found else (), job.capture.set_by)
    is_stream = bool(job.capture.samples and job.capture.samples.is_stream)
    access = f". In the smallest batch, {unexplained(facts, x)}" if (x := diagnosis.access) else ""
    return Report(
        outcome="shrunk",
        evidence=_EVIDENCE.get(type(diagnosis.confirmation)),
        device=job.device.name,
        failure=facts.failure,
        cause=led_by(said, named, is_stream) + access,
        claim=stated(facts, upheld.source),
        call=diagnosis.call,
        fingerprint=fingerprint(target.failure, target.original.statements, job.bundle.step.model),
        chain=chain(facts, audited.chain),
        offenders=found,
        samples=named,
        picture=None if job.request.options.redact else picture(facts, found),
        control=upheld.control or (diagnosis.control.text if diagnosis.control else None),
        **_fix_fields(audited.fix),
        values_that_matter=list(diagnosis.values_that_matter or ()),
        matches_log=matches_log,
        rate=None if shrunk.rate == 1 else round(shrunk.rate, 3),
        shapes=list(islice(_shapes(shrunk), MAX_SHAPES)),
        axes=list(layout.describe(shrunk.best)),
        elements=Elements(before=layout.elements(()), after=layout.elements(shrunk.best)),
        minimal=shrunk.is_complete and not uncut,
        history=list(analysis.history),
        trials=analysis.trials,
        checks=max(0, analysis.replays.count - analysis.trials),
        restarts=shrunk.restarts,
        seconds=0,
        other_failures=_other_failures(audited),
        notes=[*_setup_notes(analysis), *log_notes, *_caveats(job, audited, uncut)],
    )


def _placed(target: Target) -> Failure:
    """Returns the failure with its place. Memory runs out elsewhere as the batch is cut."""
    raised, failure = target.original.raised, target.failure
    if failure.kind == Kind.OUT_OF_MEMORY and raised and raised.site:
        return replace(failure, module=raised.site.module, line=raised.site.line)
    return failure


def _samples(job: Job, facts: Facts, upheld: Upheld) -> list[Sample]:
    if not (found := upheld.offenders):
        return []
    cells, layout = [(path, tuple(at)) for path, at in found.cells], facts.layout
    named = samples(job.capture.samples, layout, cells, found.rows)
    # The cause is about the first cell, so its sample leads.
    first = samples(job.capture.samples, layout, cells[:1], ())
    named.sort(key=lambda each: each not in first)
    if (culprit := job.capture.culprit) and is_behind(culprit, facts, upheld.source):
        return with_culprit(named, culprit, row_of(layout, cells[0]) or 0)
    return named


def _fix_fields(fix: Fix | None) -> dict[str, Any]:
    if fix is None:
        return {}
    effect, result = fix.effect, None
    if effect and effect.left:
        result = f"this failure is then gone, and the batch goes on to fail in {effect.left.place}"
    elif effect and not effect.is_finished:
        result = "this failure is then gone. The batch is too large to run to its end here"
    return {
        "likely_fix": fix.proposal.text,
        "fix_kind": fix.proposal.kind,
        "fix_tested": bool(effect and effect.passes),
        "fix_falls_short": result,
    }


def _other_failures(audited: Audited) -> list[Failure]:
    left = [audited.fix.effect.left] if audited.fix and audited.fix.effect else []
    return [*dict.fromkeys(filter(None, [*left, *audited.diagnosis.shrunk.other_failures]))]


def _shapes(shrunk: Shrunk) -> Iterator[Shape]:
    layout, plan = shrunk.layout, shrunk.plan
    for node in layout.nodes.values():
        if node.shape and layout.is_alive(node.path, plan):
            yield Shape(path=node.path, before=list(node.shape), after=list(plan.shape_of(node)))


def _setup_notes(analysis: Analysis) -> Iterator[str]:
    if analysis.job.weights_that_fit < math.inf:
        yield (
            "The model is larger than the memory, so each replay ended after the layers that fit. "
            "A step that is said to pass did so up to there."
        )
    if reason := analysis.job.device.why_not_gpu:
        yield f"The replay ran on the CPU. {reason}"
    elif analysis.replays.written_for_cpu:
        yield (
            "The step creates tensors on the host and mixes them with those on the GPU. "
            "The replay moved them to the GPU."
        )
    result = analysis.result
    redaction = result.diagnosis.redaction if isinstance(result, Audited) else None
    yield from (redaction.bundle if redaction else analysis.job.bundle).notes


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


def _caveats(job: Job, audited: Audited, uncut: list[str]) -> Iterator[str]:
    diagnosis, shrunk = audited.diagnosis, audited.diagnosis.shrunk
    ended = "was stopped" if audited.was_interrupted else "ran out of budget"
    if isinstance(diagnosis.confirmation, Skipped):
        yield f"The job {ended} before the result had run without badbatch's own checks."
    if isinstance(diagnosis.confirmation, Refuted):
        yield "The result did not fail in the same way in a new process, without badbatch's checks."
    if not shrunk.is_complete:
        yield f"The search {ended}, so a smaller batch may fail too."
    if not audited.is_complete:
        yield f"The job {ended} before all checks had run. What they would have shown is left out."
    if uncut:
        yield (
            f"No way to cut {summary.listed(uncut)} was found, so it was left whole. Name its "
            "dimensions with `--axis`, or teach badbatch its type with `badbatch.register_adapter`."
        )
    if not shrunk.target.is_of_whole_batch:
        yield (
            "The whole batch took too long to replay, and this failure is from a part of it. So "
            "are the numbers inside the model. To replay all of it, raise the budget."
        )
    if shrunk.target.failure.kind == Kind.HANG:
        yield "A replay may take a quarter of the budget. If the step is only slow, raise it."
    if shrunk.target.traced and shrunk.target.traced.violation.doubtful:
        yield "This rule is in doubt: some GPUs or releases of PyTorch may accept the call."
    if job.bundle.step.runs_compiled:
        yield (
            "The failure needs `torch.compile`: the whole batch passes eagerly. To shrink the "
            "graph too, set TORCHDYNAMO_REPRO_AFTER=aot, which starts PyTorch's own minifier."
        )
    if shrunk.conditions.uncached:
        yield f"The search ran with {NO_CACHING}=1, since the caching allocator hides overruns."
    if not shrunk.conditions.guard and not job.bundle.step.runs_compiled:
        yield "The failure did not show under badbatch's own checks, so the search left them off."
    if data := [each.file for each in diagnosis.described.sources if not each.is_code]:
        yield f"The code opens these files, which travel with it: {', '.join(data)}."
    if shrunk.target.original.was_cut_short and not (audited.fix and audited.fix.effect):
        yield "To save time, the whole batch ran only a little past the failure. It may have more."
    if shrunk.needs_seed:
        yield "The failure depends on random numbers. minimal.pt holds a state that fails."
    if redaction := diagnosis.redaction:
        values = [f"values of {path}" for path in diagnosis.values_that_matter or ()]
        yield (
            f"Redacted. The result files keep: {'; '.join((*values, *redaction.kept))}. The "
            "reports name the offending values, and quote the error's message."
        )
        if not (redaction.is_confirmed and diagnosis.is_complete):
            yield "All that had not been tried was taken out, so the result files may not fail."
