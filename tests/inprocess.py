"""The real stages with a runner that starts no process, which makes a test of one batch quick."""

from types import SimpleNamespace

from badbatch.batch.cut import cut
from badbatch.batch.layout import Layout
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.load import assemble
from badbatch.contract.request import Request
from badbatch.engine.deadline import Deadline
from badbatch.engine.load import Job
from badbatch.engine.pipeline import analyse
from badbatch.engine.reporting import report_of
from badbatch.engine.runners import on_device
from badbatch.replay.device import cpu


class InProcessRunner:
    restarts = 0

    def __init__(self, job):
        self._loaded = on_device(job.bundle, job.device, job.log, job.weights_that_fit)

    def run(self, trial, timeout, stopped):
        return self._loaded.run(trial)

    def restart(self):
        pass

    def close(self):
        pass


def analysed(model, inputs, *, axis=(), runner=InProcessRunner, deadline=None, **keys):
    step = assemble({"model": model, "inputs": inputs, **keys})
    bundle, layout = Bundle(step, {}, (), None, None, False), Layout.of(step.batch_tree())
    job = Job(Request.of("unused", axis=axis), bundle, layout, None, cpu())
    return analyse(job, runner, deadline or Deadline(), lambda _: None)


def reduced(model, inputs, **keys):
    """Returns the report's fields, with the smallest `inputs` and `targets`, also `redacted`."""
    analysis = analysed(model, inputs, **keys)
    report, layout = report_of(analysis), analysis.job.layout
    assert report.outcome == "shrunk", report.cause
    diagnosis = analysis.result.diagnosis
    return SimpleNamespace(
        **dict(report),
        **cut(layout.root, diagnosis.shrunk.plan).value,
        redacted=cut(layout.root, diagnosis.zeroed).value,
        diagnosis=diagnosis,
        groups={frozenset(each.dims) for each in report.axes},
    )
