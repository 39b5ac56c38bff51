"""Words what the first replay has already shown, so that the user need not wait for the search."""

from badbatch.engine.diagnosis.cause import cause, unexplained
from badbatch.engine.diagnosis.claims import BadValues
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.diagnosis.samples import led_by, samples
from badbatch.engine.load import Job
from badbatch.engine.target import Target


def first_cause(job: Job, target: Target) -> str | None:
    """Returns None for a failure that no rule covers. Only the search can explain that."""
    if not (traced := target.traced) or job.capture.loss_growth:
        return None
    violations = tuple(target.violations_in(target.original))
    facts = Facts(target.failure, violations, None, job.layout, (), job.bundle.step.classes())
    if not traced.verbatim:
        return unexplained(facts, traced.violation)
    text = cause(facts, BadValues(traced.cells[:1], None, verbatim=True), (), job.capture.set_by)
    captured = job.capture.samples
    named = samples(captured, job.layout, traced.cells[:1], ())
    return led_by(text, job.shown_samples(named), bool(captured and captured.is_stream))
