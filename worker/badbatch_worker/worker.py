"""`badbatch worker`: takes one job at a time from the Celery queue."""

import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Iterator

import httpx
from celery.exceptions import WorkerShutdown

from badbatch.errors import BadInput
from badbatch_api import broker
from badbatch_api.protocol import Presence, queue_of
from badbatch_api.settings import BROKER_URL, WORKER_TOKEN, WorkerSettings
from badbatch_worker import api
from badbatch_worker.attendance import attending
from badbatch_worker.devices import Reservation, reserve
from badbatch_worker.job import run_job
from badbatch_worker.sandbox.cell import Cell

log = logging.getLogger(__name__)


class Worker:
    """Holds a cell that has already imported torch, so that no job waits for that."""

    def __init__(self, client: httpx.Client, presence: Presence) -> None:
        self._client, self._presence = client, presence
        self._cell = Cell(presence.device)

    def take(self, job_id: str) -> None:
        with _dropping(job_id):
            self._run(api.Claim.take(self._client, job_id, self._presence))
        # Not sooner: importing torch takes a core for longer than most jobs run.
        self._warm_up()

    def close(self) -> None:
        self._cell.close()

    def _run(self, claim: api.Claim) -> None:
        log.info("job %s is taken by worker %s", claim.job_id, self._presence.id)
        try:
            self._warm_up()  # in case the engine died while it waited
            with self._cell:
                run_job(claim, self._cell, self._presence.device)
        except WorkerShutdown:
            with _dropping(claim.job_id):
                claim.release()
            raise

    def _warm_up(self) -> None:
        if not self._cell.alive:
            self._cell.close()
            self._cell = Cell(self._presence.device)


@contextlib.contextmanager
def _dropping(job_id: str) -> Iterator[None]:
    """Lets go of a job that the API will not or cannot talk about."""
    try:
        yield
    except api.NotOurs:
        log.debug("job %s is not ours", job_id)
    except httpx.HTTPError as error:
        log.warning("job %s is left for the API to queue again: %s", job_id, error)


def work(server: str, device: str) -> None:
    """A worker of its own, set up from the environment."""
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
    client, app = api.connect(server, token), broker.connect(broker_url)
    with reserve(device) as reservation:
        reserved, presence = reservation.device, _introduce(reservation)
        with contextlib.closing(Worker(client, presence)) as worker:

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
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, _shut_down)
            with attending(client, presence), contextlib.suppress(WorkerShutdown):
                log.info("worker %d takes jobs from %s, on %s", os.getpid(), server, reserved)
                controller.start()


def _introduce(reservation: Reservation) -> Presence:
    """Logs which layers of the sandbox hold, and returns what this worker has to offer."""
    layers = reservation.layers
    log.log(
        logging.INFO if layers.confined else logging.WARNING,
        "uploads are %s; layers that hold: %s; missing: %s",
        "sandboxed" if layers.confined else "NOT sandboxed",
        ", ".join(layers.holding) or "none",
        ", ".join(layers.missing) or "none",
    )
    return Presence(
        id=f"{os.getpid()}-{secrets.token_hex(4)}",
        device=reservation.device,
        confined=layers.confined,
        holding=layers.holding,
        missing=layers.missing,
    )


def _shut_down(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # a second signal must not break the winding up
    raise WorkerShutdown(0)
