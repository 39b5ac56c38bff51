"""Decides what the result files hold: the smallest batch, redacted if asked, and no secret."""

from dataclasses import dataclass

from badbatch.axes.cut import Plan, cut
from badbatch.axes.tree import Node, parse
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.masking import masked_bundle
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.load import Job


@dataclass(frozen=True)
class Shareable:
    bundle: Bundle  # its step still has the whole batch, which is never written
    batch: Node


def shareable(job: Job, diagnosis: Diagnosis, plan: Plan) -> Shareable:
    """Returns the step with the batch that `plan` makes, unless redaction has made its own."""
    redaction = diagnosis.redaction
    batch = redaction.batch if redaction else cut(diagnosis.shrunk.layout.root, plan)
    bundle = redaction.bundle if redaction else job.bundle
    bundle, values = masked_bundle(bundle, batch.value, job.secrets)
    if any(value is not batch.value[key] for key, value in values.items()):
        batch = parse(values, bundle.step.calling == "args")
    return Shareable(bundle, batch)
