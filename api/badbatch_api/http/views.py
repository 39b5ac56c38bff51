"""A job as its owner sees it: no lease, and no path on the server."""

from datetime import datetime, timezone

from badbatch.report import Progress, Report
from badbatch_api.protocol import Message, Problem
from badbatch_api.store.folders import ARCHIVE
from badbatch_api.store.job import Job, Status

JOBS = "/v1/jobs"


class JobView(Message):
    """One upload, and what has come of it."""

    id: str
    name: str
    """The bundle's file name."""
    status: Status
    cancel_requested: bool
    attempts: int
    """More than 1 if a worker was lost while it ran the job."""
    progress: Progress
    report: Report | None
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


def view(job: Job) -> JobView:
    return JobView(
        id=job.id,
        name=job.submission.name,
        status=job.status,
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


def _progress(job: Job) -> Progress:
    if job.status is Status.RUNNING:
        return job.progress or Progress(phase="loading")
    if report := job.report:
        return Progress(
            phase=job.status.value, trials=report.trials, elements=report.elements.after
        )
    return Progress(phase=job.status.value)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
