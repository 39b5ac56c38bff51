"""Runs badbatch on a draw. Nothing else in this benchmark calls it."""

import copy
from dataclasses import dataclass

from tests.inprocess import reduced

from badbatch.contract.report import Report
from benchmarks.accuracy.draw import Draw
from benchmarks.accuracy.subject import TARGETS, Batch, batch_of, keywords


@dataclass(frozen=True)
class Result:
    report: Report
    smallest: Batch
    """What `minimal.pt` would hold."""


def shrink(draw: Draw) -> Result:
    """Runs the stages of a job up to its report, on a copy of the model, in this process."""
    model, loss_fn = copy.deepcopy((draw.subject.model, draw.subject.loss_fn))
    batch = draw.fault.given
    loss = {"targets": batch[TARGETS].clone(), "loss_fn": loss_fn} if loss_fn else {}
    found = reduced(model, keywords(batch), **loss)
    return Result(report_in(found), batch_of(found.inputs, found.targets if loss else None))


def report_in(found: object) -> Report:
    return Report(**{name: getattr(found, name) for name in Report.model_fields})
