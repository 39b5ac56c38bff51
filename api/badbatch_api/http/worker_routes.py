"""The `/internal` routes, with which workers check in, claim jobs and transfer files.

Because of them, a worker needs no database password and no shared disk.
"""

import logging
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request
from fastapi.concurrency import run_in_threadpool

from badbatch.contract.pieces import Cutter
from badbatch.output.results.files import RESULT_FILES
from badbatch_api.http.auth import CurrentService
from badbatch_api.http.downloads import Download
from badbatch_api.http.errors import Refusal
from badbatch_api.http.streams import drafting, receive_body
from badbatch_api.protocol import (
    LEASE_HEADER,
    CheckIn,
    CheckInReply,
    ClaimReply,
    Heartbeat,
    HeartbeatReply,
    JobResult,
    PartInfo,
    WorkerInfo,
)
from badbatch_api.service import Service
from badbatch_api.settings import ALLOW_UNSANDBOXED
from badbatch_api.store.job import Job, part_path

CHECK_INS_PER_LEASE = 15  # a worker counts as alive for half a lease, so several may be lost

log = logging.getLogger(__name__)
router = APIRouter(prefix="/internal", include_in_schema=False)

Lease = Annotated[str, Header(alias=LEASE_HEADER)]


def _leased(job_id: str, lease: Lease, service: CurrentService) -> Job:
    return _held(service.store.leased(job_id, lease))


LeasedJob = Annotated[Job, Depends(_leased)]


@router.get("/hello", status_code=204)
async def hello() -> None:
    """Lets a starting worker check its address and token."""


@router.post("/check-in")
def check_in(worker: CheckIn, service: CurrentService) -> CheckInReply:
    _require_sandbox(worker, service)
    if service.worker_registry.check_in(worker):
        layers = list(worker.holding), list(worker.missing)
        log.info(
            "worker %s is on %s; its sandbox has %r, lacks %r", worker.id, worker.device, *layers
        )
        service.dispatcher.resend_missing()  # jobs may wait in the other queue
    kept = service.store.existing(worker.keeps) if worker.keeps else {}
    return CheckInReply(
        again_in=service.config.limits.lease_seconds / CHECK_INS_PER_LEASE,
        deleted=tuple(job_id for job_id in worker.keeps if job_id not in kept),
    )


@router.post("/check-out", status_code=204)
def check_out(worker: WorkerInfo, service: CurrentService) -> None:
    service.worker_registry.check_out(worker)


@router.post("/jobs/{job_id}/claim")
def claim(job_id: str, worker: WorkerInfo, service: CurrentService) -> ClaimReply:
    _require_sandbox(worker, service)
    job = _held(service.store.claim(job_id))
    assert job.lease
    service.publish(job)
    stored = service.files.of_job(job.id)
    parts = {
        path: PartInfo(size=file.size, identity=file.identity)
        for path in job.submission.roles
        if (file := stored.get(part_path(path)))
    }
    resume = service.store.best(job.id)
    return ClaimReply(lease=job.lease, submission=job.submission, parts=parts, resume=resume)


@router.post("/jobs/{job_id}/heartbeat")
def heartbeat(
    job_id: str, lease: Lease, beat: Heartbeat, service: CurrentService
) -> HeartbeatReply:
    job = _held(service.store.renew(job_id, lease, beat.progress))
    return HeartbeatReply(cancel=job.cancel_requested)


@router.get("/jobs/{job_id}/parts/{path:path}")
def download_part(job: LeasedJob, path: str, request: Request, service: CurrentService) -> Download:
    if not (file := service.files.of_job(job.id).get(part_path(path))):
        raise Refusal.of("no_such_file", "The job has no such part.", "The claim lists them.")
    return Download.of(file, request, {})


@router.put("/jobs/{job_id}/files/{name}", status_code=204)
async def upload_file(
    job: LeasedJob, lease: Lease, name: str, request: Request, service: CurrentService
) -> None:
    if name not in RESULT_FILES:
        remedy = f"Send only {', '.join(RESULT_FILES)}."
        raise Refusal.of("no_such_file", "That is not a result file.", remedy)
    async with drafting(service.files, job.owner) as draft:
        cutter = Cutter(lambda piece: draft.append(job.result_path(name), piece))
        await receive_body(request, cutter.write)
        await run_in_threadpool(cutter.close)
        _held(await run_in_threadpool(service.store.attach, job.id, lease, draft))


@router.post("/jobs/{job_id}/end", status_code=204)
def end(job: LeasedJob, lease: Lease, body: JobResult, service: CurrentService) -> None:
    stored = service.files.of_job(job.id)
    files = [name for name in RESULT_FILES if job.result_path(name) in stored]
    service.publish(_held(service.store.end(job.id, lease, body.result, files)))


@router.post("/jobs/{job_id}/release", status_code=204)
def release(job_id: str, lease: Lease, service: CurrentService) -> None:
    service.publish(_held(service.store.release(job_id, lease)))


@router.post("/jobs/{job_id}/abandon", status_code=204)
def abandon(job_id: str, lease: Lease, service: CurrentService) -> None:
    service.publish(_held(service.store.abandon(job_id, lease)))


def _require_sandbox(worker: WorkerInfo, service: Service) -> None:
    if service.config.needs_sandbox and not worker.confined:
        raise Refusal(
            403,
            "no_sandbox",
            "Other hosts can reach this service, so it gives no job to a worker with no sandbox.",
            f"Use a host with Landlock and seccomp, or start `serve` with {ALLOW_UNSANDBOXED}=1.",
        )


def _held(job: Job | None) -> Job:
    if job is None:
        message = "The job has ended, was deleted, or belongs to another worker."
        raise Refusal(409, "not_yours", message, "Stop working on it.")
    return job
