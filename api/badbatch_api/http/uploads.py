"""Turns an upload into a stored job. A refused or broken upload leaves nothing behind."""

import contextlib

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from badbatch_api.environment import variable
from badbatch_api.http.errors import Refusal
from badbatch_api.http.form import Form
from badbatch_api.http.streams import drafting, receive_form
from badbatch_api.protocol import Submission
from badbatch_api.service import Service
from badbatch_api.store.files import MissingPiece
from badbatch_api.store.job import Job
from badbatch_api.store.jobs import QueueFull


async def accept_upload(request: Request, service: Service, owner: str, key: str | None) -> Job:
    """Returns the new job, or the one that an earlier request with this idempotency key made."""
    try:
        return await _accept(request, service, owner, key)
    except QueueFull:
        raise Refusal.of(
            "too_many_jobs",
            f"You have {service.config.limits.max_queued} queued jobs, this server's limit.",
            f"Wait for one to start, cancel one, or have {variable('max_queued')} raised.",
        ) from None


async def _accept(request: Request, service: Service, owner: str, key: str | None) -> Job:
    store, limits = service.store, service.config.limits
    if earlier := await run_in_threadpool(store.repeated, owner, key, limits.max_queued):
        return earlier
    size = int(request.headers.get("content-length", 0))
    if not await run_in_threadpool(service.has_room_for, size):
        raise Refusal.of("disk_full")
    async with drafting(service.files, owner) as draft:
        form = Form(draft, limits.max_upload)
        await receive_form(request, form.open_part)
        submission = await run_in_threadpool(_completed, form, service, owner)
        job, is_new = await run_in_threadpool(
            store.add, owner, key, limits.max_queued, submission, draft
        )
    if is_new:
        service.publish(job)
    return job


def _completed(form: Form, service: Service, owner: str) -> Submission:
    if form.from_job is None:
        return form.submission()
    job = service.store.get(form.from_job, owner) if form.from_job.isalnum() else None
    with contextlib.suppress(MissingPiece):  # it has just been deleted
        if job:
            form.inherit(job)
            return form.submission()
    message = f"You have no job {form.from_job!r:.80} to take parts from."
    raise Refusal.of("no_such_job", message, "Send all of its parts again.")
