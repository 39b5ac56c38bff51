"""Runs `badbatch worker`, which takes one job at a time from the Celery queue."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator

import httpx
from celery.exceptions import WorkerShutdown

from badbatch.contract.errors import BadInput
from badbatch_api import broker
from badbatch_api.protocol import WorkerInfo, queue_of
from badbatch_api.settings import BROKER_URL, WORKER_TOKEN, WorkerSettings
from badbatch_worker import api_client, shutdown
from badbatch_worker.devices import Reservation, reserve
from badbatch_worker.job import run_job
from badbatch_worker.kept_files import KeptFiles
from badbatch_worker.registration import registered
from badbatch_worker.sandbox.limits import JobLimits
from badbatch_worker.sandbox.preloader import NotPreloaded, Preloader
from badbatch_worker.sandbox.sandboxed_engine import SandboxedEngine

log = logging.getLogger(__name__)


class Worker:
    """Runs jobs. It starts each job's engine ahead of time, so that no job waits for torch."""

    def __init__(self, client: httpx.Client, info: WorkerInfo) -> None:
        self._client, self._info = client, info
        self.kept = KeptFiles(JobLimits().keep_files)
        self._preloader = self._new_preloader() if sys.platform == "linux" else None
        self._engine: SandboxedEngine | None = None
        if not self._preloader:
            self._ready_engine()

    def take(self, job_id: str) -> None:
        self._ready_engine()  # before the claim, whose lease would run out during slow imports
        with _dropping_on_error(job_id):
            self._run(api_client.Claim.take(self._client, job_id, self._info))
        self._ready_engine()

    def close(self) -> None:
        self.kept.close()
        if self._engine:
            self._engine.close()
        if self._preloader:
            self._preloader.close()

    def _run(self, claim: api_client.Claim) -> None:
        log.info("job %s is taken by worker %s", claim.job_id, self._info.id)
        try:
            with self._ready_engine() as engine:  # it may have died while it waited
                run_job(claim, engine, self._info.device, self.kept)
        except WorkerShutdown:
            with _dropping_on_error(claim.job_id):
                claim.release()
            raise

    def _ready_engine(self) -> SandboxedEngine:
        if self._engine and self._engine.alive:
            return self._engine
        if self._engine:
            self._engine.close()
        if self._preloader and not self._preloader.alive:
            self._preloader.close()
            self._preloader = self._new_preloader()
        try:
            self._engine = SandboxedEngine(self._info.device, self._preloader)
        except NotPreloaded as reason:
            log.warning("each job imports torch anew from now on: %s", reason)
            assert self._preloader
            self._preloader.close()
            self._preloader, self._engine = None, SandboxedEngine(self._info.device)
        return self._engine

    def _new_preloader(self) -> Preloader:
        return Preloader(JobLimits().preload, gpu=self._info.device != "cpu")


@contextlib.contextmanager
def _dropping_on_error(job_id: str) -> Iterator[None]:
    """Drops the job if it is no longer ours, or if the API cannot be reached."""
    try:
        yield
    except api_client.JobUnavailable:
        log.debug("job %s is not ours", job_id)
    except httpx.HTTPError as error:
        log.warning("job %s is left for the API to queue again: %s", job_id, error)


def work(server: str, device: str) -> None:
    """Runs a worker that was started apart from `serve`, with settings from the environment."""
    settings = WorkerSettings()
    if not settings.broker_url:
        raise BadInput(
            "bad_setting",
            f"{BROKER_URL} is not set. The embedded broker serves only `serve`'s own workers.",
            "Set it to the same Redis URL here and for `badbatch serve`.",
        )
    if not settings.worker_token:
        remedy = "Set it to the same secret here and for `badbatch serve`."
        raise BadInput("bad_setting", f"{WORKER_TOKEN} is not set.", remedy)
    consume(server, settings.worker_token, settings.broker_url, device)


def consume(server: str, token: str, broker_url: str, device: str) -> None:
    """Runs until SIGINT or SIGTERM. A job that is running then goes back to the queue."""
    client, app = api_client.connect(server, token), broker.connect(broker_url)
    with reserve(device) as reservation:
        reserved, info = reservation.device, _worker_info(reservation)
        with contextlib.closing(Worker(client, info)) as worker:

            def shrink(job_id: str) -> None:
                worker.take(job_id)

            app.task(shrink, name=broker.TASK)
            # The solo pool runs the task in the main thread, where a signal can interrupt it.
            controller = app.WorkController(
                pool_cls="solo",
                concurrency=1,
                queues=[queue_of(reserved)],
                without_gossip=True,
                without_heartbeat=True,
                without_mingle=True,
            )
            shutdown.raise_on_signals()
            with registered(client, info, worker.kept), contextlib.suppress(WorkerShutdown):
                log.info("worker %d takes jobs from %s, on %s", os.getpid(), server, reserved)
                controller.start()


def _worker_info(reservation: Reservation) -> WorkerInfo:
    """Logs which layers of the sandbox hold, and returns what this worker tells the API."""
    layers = reservation.layers
    log.log(
        logging.INFO if layers.confined else logging.WARNING,
        "uploads are %s; layers that hold: %s; missing: %s",
        "sandboxed" if layers.confined else "NOT sandboxed",
        ", ".join(layers.holding) or "none",
        ", ".join(layers.missing) or "none",
    )
    if layers.advice:
        log.warning("%s", layers.advice)
    return WorkerInfo(
        id=f"{os.getpid()}-{secrets.token_hex(4)}",
        device=reservation.device,
        confined=layers.confined,
        holding=layers.holding,
        missing=layers.missing,
    )
