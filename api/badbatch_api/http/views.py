"""The JSON in which a job is shown to its owner. It has no lease, and no path on the server."""

from datetime import datetime, timezone

from badbatch.remote.problem import Problem
from badbatch.report import Report
from badbatch_api.protocol import Message
from badbatch_api.store.folders import ARCHIVE
from badbatch_api.store.job import Job, Status
from badbatch_api.worker_registry import WorkerRegistry

JOBS = "/v1/jobs"


class ProgressView(Message):
    """How far a job has come."""

    phase: str
    """What a running job is doing, or else its status."""
    trials: int = 0
    elements: int | None = None
    """The size of the smallest failing batch so far."""


class JobView(Message):
    """An uploaded job, with its status and its result."""

    id: str
    """Names the job in its URLs."""
    name: str
    """The bundle's file name."""
    status: Status
    """A job that did not reproduce is `done` too: see `report.outcome`."""
    waiting: str | None
    """Why no worker can take this queued job, if none can."""
    cancel_requested: bool
    """Whether it was asked to stop."""
    attempts: int
    """More than 1 if a worker was lost while it ran the job."""
    progress: ProgressView
    report: Report | None
    """The content of `report.json`, once there is one."""
    files: dict[str, str]
    """Each result file's URL on this server, by name."""
    error: Problem | None
    """Why the job is `failed`."""
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class JobPage(Message):
    """Jobs, newest first."""

    jobs: list[JobView]
    next: str | None
    """The URL of the next page, if there is one."""


def view(job: Job, worker_registry: WorkerRegistry) -> JobView:
    queued = job.status is Status.QUEUED
    return JobView(
        id=job.id,
        name=job.submission.name,
        status=job.status,
        waiting=worker_registry.waiting_reason(job.submission.options.device) if queued else None,
        cancel_requested=job.cancel_requested,
        attempts=job.attempts,
        progress=_progress(job),
        report=job.report,
        files={name: f"{JOBS}/{job.id}/files/{name}" for name in downloads(job)},
        error=job.error if job.status is Status.FAILED else None,
        created_at=datetime.fromtimestamp(job.created_at, timezone.utc),
        started_at=_moment(job.started_at),
        ended_at=_moment(job.ended_at),
    )


def downloads(job: Job) -> tuple[str, ...]:
    return (*job.files, ARCHIVE) if job.files else ()


def _progress(job: Job) -> ProgressView:
    if job.status is Status.RUNNING:
        if not (latest := job.progress):
            return ProgressView(phase="loading")
        return ProgressView(phase=latest.phase, trials=latest.trials, elements=latest.elements)
    if report := job.report:
        return ProgressView(
            phase=job.status.value, trials=report.trials, elements=report.elements.after
        )
    return ProgressView(phase=job.status.value)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
