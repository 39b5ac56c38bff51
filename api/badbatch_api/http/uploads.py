"""Turns an upload into a stored job. A refused or broken upload leaves nothing behind."""

import contextlib

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from badbatch_api.environment import variable
from badbatch_api.http.errors import Refusal, disk_full
from badbatch_api.http.form import Form
from badbatch_api.http.streams import receive_form
from badbatch_api.protocol import Submission
from badbatch_api.service import Service
from badbatch_api.store.job import Job, new_job_id


async def accept_upload(request: Request, service: Service, owner: str, key: str | None) -> Job:
    """Returns the new job, or the one that an earlier request with this idempotency key made."""
    if earlier := await run_in_threadpool(_repeated_job, service, owner, key):
        return earlier
    is_full = await run_in_threadpool(service.reserve.is_disk_full)
    if is_full or int(request.headers.get("content-length", 0)) > service.reserve.free_bytes():
        raise disk_full()
    job_id = new_job_id()
    with service.folders.incoming(job_id) as folder:
        form = Form(folder)
        await receive_form(request, form.open_part)
        submission = await run_in_threadpool(_completed, form, service, owner)
        await run_in_threadpool(service.folders.keep, folder, owner, form.digests)
        return await run_in_threadpool(_store, service, job_id, owner, key, submission)


def _completed(form: Form, service: Service, owner: str) -> Submission:
    if form.from_job is None:
        return form.submission()
    job = service.store.get(form.from_job, owner) if form.from_job.isalnum() else None
    with contextlib.suppress(FileNotFoundError):  # it is being deleted
        if job:
            form.inherit(job.submission, service.folders.parts(job))
            return form.submission()
    message = f"You have no job {form.from_job!r:.80} to take parts from."
    raise Refusal(404, "no_such_job", message, "Send all of its parts again.")


def _store(
    service: Service, job_id: str, owner: str, key: str | None, submission: Submission
) -> Job:
    with service.admission:
        # Checked again, since other uploads may have ended while this one arrived.
        earlier = _repeated_job(service, owner, key)
        job = earlier or service.store.add(job_id, owner, submission, key)
    if earlier:
        service.folders.remove(job_id)
    else:
        service.publish(job)
    return job


def _repeated_job(service: Service, owner: str, key: str | None) -> Job | None:
    """Finds the job that this request repeats. Refuses a new one if the owner's queue is full."""
    if key and (earlier := service.store.keyed(owner, key)):
        return earlier
    if service.store.backlog(owner) >= (most := service.config.limits.max_queued):
        raise Refusal(
            429,
            "too_many_jobs",
            f"You have {most} queued jobs, which is this server's limit.",
            f"Wait for one to start, cancel one, or have {variable('max_queued')} raised.",
            {"Retry-After": "10"},
        )
    return None
