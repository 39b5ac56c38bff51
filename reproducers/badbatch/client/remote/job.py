"""The client's model of a job. Fields that a newer service adds are ignored."""

from pydantic import BaseModel, ConfigDict

from badbatch.client.remote.problem import Problem, error_for
from badbatch.contract.errors import BadbatchError, stopped_error
from badbatch.contract.report import Progress
from badbatch.output.display import Report

JOBS = "/v1/jobs"


class Job(BaseModel):
    """A job's status and result, at the time when the service was asked."""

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


def report_of(job: Job) -> Report:
    """Returns a job's report, or raises the error that a local run would have raised."""
    if job.report:
        return job.report
    if job.error:
        raise error_for(job.error)
    if job.ended:
        raise stopped_error()
    raise BadbatchError("not_ready", f"The job is still {job.status}.", "Wait for it to end.")
