"""Sends queued jobs to the broker, and sends them again if their messages are lost."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

from badbatch_api import broker
from badbatch_api.protocol import QUEUES
from badbatch_api.store.job import Job
from badbatch_api.store.jobs import JobStore
from badbatch_api.worker_registry import WorkerRegistry

log = logging.getLogger(__name__)


class Dispatcher:
    """Talks to the broker from a thread of its own, so that a frozen broker blocks no request."""

    def __init__(
        self, app: Celery, store: JobStore, worker_registry: WorkerRegistry, is_embedded: bool
    ) -> None:
        self._app, self._store, self._worker_registry = app, store, worker_registry
        self._is_embedded = is_embedded
        self._thread = ThreadPoolExecutor(1, "dispatcher")

    def announce(self, job: Job) -> None:
        def announce() -> None:
            queue = self._worker_registry.alive().route(job.submission.options.device)
            broker.announce(self._app, queue, job.id)

        self._attempt(announce)

    def resend_missing(self) -> None:
        """Announces jobs again if their messages were lost, or their queue has no worker left."""
        self._attempt(self._resend_missing)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _resend_missing(self) -> None:
        # Nothing tells which message is missing, so all are sent again. A double does no harm,
        # and leaves the queue deep enough that no replica sends them a third time.
        workers, queued = self._worker_registry.alive(), self._store.queued()
        for queue in QUEUES:
            waiting = [x for x in queued if workers.route(x.submission.options.device) == queue]
            depth = broker.depth(self._app, queue)
            if self._is_embedded and not depth:
                broker.purge(self._app, queue)  # it keeps delivered messages, and has no other API
            if depth < len(waiting):
                for job in waiting:
                    broker.announce(self._app, queue, job.id)

    def _attempt(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                action()
            except Exception as error:  # each transport raises its own kinds
                log.warning("queued jobs wait for the next sweep: %s", error)

        self._thread.submit(attempt)
