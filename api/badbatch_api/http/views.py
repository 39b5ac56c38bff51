"""The JSON in which a job is shown to its owner. It has no lease, and no path on the server."""

import shlex
from datetime import datetime, timezone

from badbatch.client.remote.problem import Problem
from badbatch.contract.report import Report
from badbatch.secrets.patterns import masked
from badbatch_api.protocol import FileRole, Message, Submission
from badbatch_api.store.archive import ARCHIVE
from badbatch_api.store.job import Job, Status
from badbatch_api.worker_registry import LiveWorkers, WorkerRegistry

JOBS, EXPLAIN, SHARED = "/v1/jobs", "/v1/explain", "/shared"


class ProgressView(Message):
    """How far a job has come."""

    phase: str
    """What a running job is doing, or else its status."""
    trials: int = 0
    elements: int | None = None
    """The size of the smallest failing batch so far."""


class PartView(Message):
    """An uploaded file."""

    id: int
    """Names it in the part `role`, when a new job takes it over."""
    name: str
    role: FileRole


class JobView(Message):
    """An uploaded job, with its status and its result."""

    id: str
    """Names the job in its URLs."""
    name: str
    """The bundle's file name."""
    parts: list[PartView]
    options: dict[str, list[str]]
    """Its text parts that are not defaults, with stars over any secret."""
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
    command: str
    """Does the same on your own machine, in the folder of the files that were sent."""
    share: str | None
    """The path of its shared link, while it has one."""
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class JobPage(Message):
    """Jobs, newest first."""

    jobs: list[JobView]
    next: str | None
    """The URL of the next page, if there is one."""
    fingerprints: dict[str, int]
    """For each fingerprint on this page, how many of all your jobs have it."""
    owner: str
    """Whose token this is."""
    max_upload: int
    """The most bytes that this server takes for one job."""


class Share(Message):
    """A link that opens one result, with no token."""

    url: str
    """A path on this server."""


class SharedView(Message):
    """What a shared link shows."""

    name: str
    status: Status
    report: Report
    files: dict[str, str]
    """Each file's URL on this server, by name."""
    left_out: list[str]
    """What the job has, and the link does not open."""


def view(job: Job, worker_registry: WorkerRegistry) -> JobView:
    return views([job], worker_registry)[0]


def views(jobs: list[Job], worker_registry: WorkerRegistry) -> list[JobView]:
    is_any_queued = any(job.status is Status.QUEUED for job in jobs)
    workers = worker_registry.alive() if is_any_queued else LiveWorkers(())
    return [_view(job, workers) for job in jobs]


def _view(job: Job, workers: LiveWorkers) -> JobView:
    queued = job.status is Status.QUEUED
    return JobView(
        id=job.id,
        name=job.submission.name,
        parts=[
            PartView(id=number, name=job.submission.name_of(path), role=role)
            for number, (path, role) in enumerate(job.submission.roles.items())
        ],
        options={x: [*map(masked, texts)] for x, texts in job.submission.texts.items()},
        status=job.status,
        waiting=workers.waiting_reason(job.submission.options.device) if queued else None,
        cancel_requested=job.cancel_requested,
        attempts=job.attempts,
        progress=_progress(job),
        report=job.report,
        files={name: f"{JOBS}/{job.id}/files/{name}" for name in downloads(job)},
        error=job.error if job.status is Status.FAILED else None,
        command=_command(job.submission),
        share=job.share and f"{SHARED}/{job.share}",
        created_at=datetime.fromtimestamp(job.created_at, timezone.utc),
        started_at=_moment(job.started_at),
        ended_at=_moment(job.ended_at),
    )


def downloads(job: Job) -> tuple[str, ...]:
    return (*job.files, ARCHIVE) if job.files else ()


def _command(given: Submission) -> str:
    # A log that came as text is no file of the user's.
    flags: list[tuple[str, str]] = [
        (role, given.name_of(path))
        for path, role in given.roles.items()
        if role != "bundle" and (role != "log" or path in given.given_names)
    ]
    # The user's machine may lack the job's device, and `--redact` takes no value.
    own = {x: texts for x, texts in given.texts.items() if x not in ("device", "redact")}
    flags += ((x, text) for x, texts in own.items() for text in texts)
    words = [f"--{flag.replace('_', '-')}={masked(x)}" for flag, x in flags]
    if given.options.redact:
        words.append("--redact")
    bundle = given.name_of(given.bundle)
    if bundle.startswith("-"):
        bundle = f"./{bundle}"
    return shlex.join(["badbatch", "shrink", bundle, *words])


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
