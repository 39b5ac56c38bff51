"""The `/v1` routes, with which users submit and follow jobs.

A route's docstring is its text in /docs.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Header, Path, Query, Request, Response
from sqlalchemy.exc import OperationalError

from badbatch.output.results.files import RESULT_FILES, TEST_FILE
from badbatch_api.http.auth import CurrentService, Owner
from badbatch_api.http.downloads import Download, attachment
from badbatch_api.http.errors import ErrorBody, Refusal
from badbatch_api.http.examples import JOB_ID
from badbatch_api.http.parts import openapi_body
from badbatch_api.http.revealed import Revealed
from badbatch_api.http.uploads import accept_upload
from badbatch_api.http.views import (
    JOBS,
    SHARED,
    JobPage,
    JobView,
    Share,
    SharedView,
    downloads,
    view,
    views,
)
from badbatch_api.service import Service
from badbatch_api.store.archive import ARCHIVE, zipped
from badbatch_api.store.job import Job
from badbatch_api.store.jobs import FINGERPRINT

MAX_WAIT_SECONDS = 600.0

IdempotencyKey = Annotated[
    str | None,
    Header(
        max_length=255,
        description="A retry with the same key gets the first request's job.",
        examples=["run-42-step-1800"],
    ),
]
Cursor = Annotated[
    str | None,
    Query(pattern="^[0-9a-f]*$", description="List jobs older than this one.", examples=[JOB_ID]),
]
Fingerprint = Annotated[
    str | None,
    Query(pattern=FINGERPRINT, description="List jobs with this failure.", examples=["9c1e47b2"]),
]
Limit = Annotated[int, Query(ge=1, le=200, description="Jobs to a page, 1 to 200.", examples=[50])]
Wait = Annotated[
    float,
    Query(ge=0, description="Seconds to wait for the job's end, up to 600.", examples=[60]),
]
JobId = Annotated[str, Path(description="The job's `id`.", examples=[JOB_ID])]
FileName = Annotated[str, Path(description="A key of the job's `files`.", examples=[TEST_FILE])]

router = APIRouter(
    prefix=JOBS,
    tags=["jobs"],
    responses={"4XX": {"model": ErrorBody, "description": "What is wrong, and what to do."}},
)


@router.post("", status_code=202, openapi_extra=openapi_body())
async def submit_job(
    request: Request,
    response: Response,
    owner: Owner,
    service: CurrentService,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Upload a failing batch. Poll the URL in `Location` for the result."""
    job = await accept_upload(request, service, owner, idempotency_key or None)
    response.headers["Location"] = f"{JOBS}/{job.id}"
    return await _viewed(job, service)


@router.get("")
def list_jobs(
    owner: Owner,
    service: CurrentService,
    limit: Limit = 50,
    before: Cursor = None,
    fingerprint: Fingerprint = None,
) -> JobPage:
    """Your jobs, newest first."""
    jobs = service.store.page(owner, limit + 1, before, fingerprint)
    query = f"limit={limit}" + (f"&fingerprint={fingerprint}" if fingerprint else "")
    shown = {job.report.fingerprint or "" for job in jobs[:limit] if job.report}
    return JobPage(
        jobs=views(jobs[:limit], service.worker_registry),
        fingerprints=service.store.repeats(owner, [x for x in shown if re.match(FINGERPRINT, x)]),
        next=f"{JOBS}?{query}&before={jobs[limit - 1].id}" if jobs[limit:] else None,
        owner=owner,
        max_upload=service.config.limits.max_upload,
    )


@router.get("/{job_id}")
async def get_job(
    job_id: JobId,
    owner: Owner,
    service: CurrentService,
    wait: Wait = 0,
) -> JobView:
    """A job's status and progress, and its report and files once it has ended."""
    with service.waiters.watch(job_id) as ended:
        job = _found(await service.look_up(service.store.get, job_id, owner))
        if wait and not job.status.ended:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(ended.wait(), min(wait, MAX_WAIT_SECONDS))
            job = _found(await service.look_up(service.store.get, job_id, owner))
    return await _viewed(job, service)


@router.get("/{job_id}/files/{name}", response_class=Response)
def download_file(
    job_id: JobId, name: FileName, request: Request, owner: Owner, service: CurrentService
) -> Response:
    """One of the result files, or `reproducer.zip` with all of them. 409 until the job ends."""
    job = _found(service.store.get(job_id, owner))
    if name in (*RESULT_FILES, ARCHIVE) and not job.status.ended:
        remedy = f"Wait for it to end: GET {JOBS}/{job.id}?wait=60."
        raise Refusal.of("not_ready", f"The job is still {job.status.value}.", remedy)
    stored = service.files.of_job(job.id)
    results = {x: stored[job.result_path(x)] for x in job.files if job.result_path(x) in stored}
    if name not in downloads(job) or len(results) < len(job.files):
        remedy = "The job's `files` lists what it has, and its `report` or `error` says why."
        raise Refusal.of("no_such_file", f"The job has no file {name!r:.80}.", remedy)
    if name == ARCHIVE:
        headers = attachment(name) | {"Content-Type": "application/zip"}
        return Download(zipped(results, job.ended_at), headers)
    return Download.of(results[name], request, attachment(name))


@router.post("/{job_id}/cancel")
def cancel_job(job_id: JobId, owner: Owner, service: CurrentService) -> JobView:
    """Stop a job and keep its best result so far. A job that has ended stays as it is."""
    job = _even_if_full(service, lambda: service.store.cancel(job_id, owner))
    if job and job.status.ended:
        service.publish(job)
    return view(_found(job or service.store.get(job_id, owner)), service.worker_registry)


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: JobId, owner: Owner, service: CurrentService) -> None:
    """Remove a job with its files, and stop it if it is running."""
    job = _found(_even_if_full(service, lambda: service.store.delete(job_id, owner)))
    service.waiters.wake(job.id)
    service.files.delete_dropped()


@router.post("/{job_id}/share")
def share_job(job_id: JobId, owner: Owner, service: CurrentService) -> Share:
    """Make a link that opens this job's report, with no token. Asking again gives the same link."""
    _with_report(service.store.get(job_id, owner))
    return Share(url=f"{SHARED}/{_found(service.store.share(job_id, owner, True)).share}")


@router.get("/{job_id}/share", response_model=SharedView)
def preview_share(job_id: JobId, owner: Owner, service: CurrentService) -> Response:
    """Exactly what a link to this job reveals. It makes no link."""
    job = _with_report(service.store.get(job_id, owner))
    return Revealed.of(job, service.files).summary(f"{JOBS}/{job.id}/share")


@router.get("/{job_id}/share/files/{name}", response_class=Response)
def preview_shared_file(
    job_id: JobId, name: FileName, owner: Owner, service: CurrentService
) -> Response:
    """One of the files that a link to this job opens, as the link gives it."""
    return Revealed.of(_with_report(service.store.get(job_id, owner)), service.files).file(name)


@router.delete("/{job_id}/share", status_code=204)
def end_share(job_id: JobId, owner: Owner, service: CurrentService) -> None:
    """End the job's link. A later one is a new link."""
    _found(_even_if_full(service, lambda: service.store.share(job_id, owner, False)))


def _even_if_full(service: Service, change: Callable[[], Job | None]) -> Job | None:
    try:
        return change()
    except OperationalError:  # a write that finds no room can also end as an I/O error
        if not service.reserve:
            raise
        service.reserve.release()
        return change()


async def _viewed(job: Job, service: Service) -> JobView:
    return await service.look_up(lambda: view(job, service.worker_registry))


def _with_report(job: Job | None) -> Job:
    if not (job := _found(job)).report:
        raise Refusal.of("not_ready", "The job has no report.", "Share it once it is done.")
    return job


def _found(job: Job | None) -> Job:
    if job is None:
        raise Refusal.of("no_such_job")
    return job
