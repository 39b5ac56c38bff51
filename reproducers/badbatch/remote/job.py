"""A job as the service describes it. Fields that a later service adds are ignored."""

from pydantic import BaseModel, ConfigDict

from badbatch.emit.display import Report
from badbatch.errors import BadbatchError, BadInput
from badbatch.report import Progress

# Every other code blames what was sent, as it does in a local run.
_OUR_FAULTS = {
    "disk_full",
    "engine_died",
    "internal",
    "no_database",
    "no_replay",
    "not_ready",
    "sandbox_broken",
    "stalled",
    "stopped",
    "too_many_jobs",
    "transfer_failed",
    "worker_lost",
}


class Problem(BaseModel):
    """Why a request was refused, or why a job failed."""

    model_config = ConfigDict(frozen=True)

    code: str
    message: str
    remedy: str


class Job(BaseModel):
    """One upload, and what had come of it when the service was asked."""

    model_config = ConfigDict(frozen=True)

    id: str
    status: str
    waiting: str | None = None
    progress: Progress
    report: Report | None = None
    files: dict[str, str]
    error: Problem | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("done", "failed", "cancelled")


def error_for(problem: Problem) -> BadbatchError:
    is_ours = problem.code in _OUR_FAULTS or problem.code.endswith("_limit")
    return (BadbatchError if is_ours else BadInput)(problem.code, problem.message, problem.remedy)


def report_of(job: Job) -> Report:
    """Its report, or else the error that a local run would have raised."""
    if job.report:
        return job.report
    if job.error:
        raise error_for(job.error)
    if job.ended:
        message = "Stopped before the failure was reproduced."
        raise BadbatchError("stopped", message, "Run it again to get a result.")
    raise BadbatchError("not_ready", f"The job is still {job.status}.", "Wait for it to end.")
