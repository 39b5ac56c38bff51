"""`badbatch worker`: takes one job at a time from the Celery queue."""

import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
from celery.exceptions import WorkerShutdown

from badbatch.errors import BadInput
from badbatch.supervisor import Engine
from badbatch_api import broker
from badbatch_api.settings import BROKER_URL, WORKER_TOKEN, read_broker_url, read_token
from badbatch_worker import api
from badbatch_worker.job import run_job

log = logging.getLogger(__name__)


class Worker:
    """Holds an engine that has already imported torch, so that no job waits for that."""

    def __init__(self, client: httpx.Client, device: str) -> None:
        self._client, self._device = client, device
        self._engine = _start_engine()

    def take(self, job_id: str) -> None:
        with _dropping(job_id):
            claim = api.Claim.take(self._client, job_id)
            self._warm_up()  # in case the engine died while it waited
            self._run(claim)
        # Not sooner: importing torch takes a core for longer than most jobs run.
        self._warm_up()

    def close(self) -> None:
        self._engine.close()

    def _run(self, claim: api.Claim) -> None:
        folder = tempfile.TemporaryDirectory(prefix="badbatch-", ignore_cleanup_errors=True)
        try:
            with folder, self._engine:
                run_job(claim, self._engine, Path(folder.name), self._device)
        except WorkerShutdown:
            with _dropping(claim.job_id):
                claim.release()
            raise

    def _warm_up(self) -> None:
        if not self._engine.alive:
            self._engine.close()
            self._engine = _start_engine()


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
    token, broker_url = read_token(WORKER_TOKEN), read_broker_url()
    if not broker_url:
        raise BadInput(
            "bad_setting",
            f"{BROKER_URL} is not set. The embedded broker serves only `serve`'s own workers.",
            "Set it to the same Redis URL here and for `badbatch serve`.",
        )
    if not token:
        remedy = "Set it to the same secret here and for `badbatch serve`."
        raise BadInput("bad_setting", f"{WORKER_TOKEN} is not set.", remedy)
    consume(server, token, broker_url, device)


def consume(server: str, token: str, broker_url: str, device: str) -> None:
    """Runs until SIGINT or SIGTERM. A job that is running then goes back to the queue."""
    client, app = api.connect(server, token), broker.connect(broker_url)
    with contextlib.closing(Worker(client, device)) as worker:

        def shrink(job_id: str) -> None:
            worker.take(job_id)

        app.task(shrink, name=broker.TASK)
        # The solo pool runs the task in the main thread, where a signal can interrupt it.
        controller = app.WorkController(
            pool_cls="solo",
            concurrency=1,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _shut_down)
        log.info("worker %d takes jobs from %s, on device %s", os.getpid(), server, device)
        with contextlib.suppress(WorkerShutdown):
            controller.start()


def _shut_down(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # a second signal must not break the winding up
    raise WorkerShutdown(0)


def _start_engine() -> Engine:
    # The engine runs uploads, and the service's settings hold its secrets.
    hidden = {name for name in os.environ if name.startswith("BADBATCH_")} - {"BADBATCH_DEBUG"}
    return Engine(env={name: value for name, value in os.environ.items() if name not in hidden})
