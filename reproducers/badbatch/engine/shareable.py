"""Decides what the result files hold: the smallest batch, redacted if asked, and no secret."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from badbatch.batch.cut import Plan, cut
from badbatch.batch.tree import Node, parse
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.masking import masked_bundle
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.load import Job


@dataclass(frozen=True)
class Shareable:
    bundle: Bundle  # its step still has the whole batch, which is never written
    batch: Node
    is_masked: bool  # whether the step or the batch held a secret


def shareable(job: Job, diagnosis: Diagnosis, plan: Plan) -> Shareable:
    """Returns the step with the batch that `plan` makes, unless redaction has made its own."""
    redaction = diagnosis.redaction
    batch = redaction.batch if redaction else cut(diagnosis.shrunk.layout.root, plan)
    bundle = redaction.bundle if redaction else job.bundle
    masked, values = masked_bundle(bundle, batch.value, job.secrets)
    if in_batch := _differ(values, batch.value):
        batch = parse(values, bundle.step.calling == "args")
    return Shareable(masked, batch, in_batch or _differ(masked.step.stored, bundle.step.stored))


def _differ(copy: Mapping[str, Any], original: Mapping[str, Any]) -> bool:
    return any(value is not original[key] for key, value in copy.items())
