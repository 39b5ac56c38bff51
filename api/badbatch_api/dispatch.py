"""Sends queued jobs to the broker, and sends them again if their messages are lost."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

from badbatch_api import broker
from badbatch_api.protocol import QUEUES, Queue
from badbatch_api.store.job import Job
from badbatch_api.store.jobs import JobStore
from badbatch_api.worker_registry import WorkerRegistry

log = logging.getLogger(__name__)


class Dispatcher:
    """Talks to the broker from a thread of its own, so that a frozen broker blocks no request."""

    def __init__(self, app: Celery, store: JobStore, worker_registry: WorkerRegistry) -> None:
        self._app, self._store, self._worker_registry = app, store, worker_registry
        self._thread = ThreadPoolExecutor(1, "dispatcher")

    def announce(self, job: Job) -> None:
        self._attempt(lambda: broker.announce(self._app, self._route(job), job.id))

    def resend_missing(self) -> None:
        """Announces jobs again if their messages were lost, or their queue has no worker left."""
        self._attempt(self._resend_missing)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _resend_missing(self) -> None:
        for queue in QUEUES:
            # The embedded broker keeps delivered messages until a purge, so purge when idle too.
            if broker.depth(self._app, queue) < max(len(self._waiting(queue)), 1):
                broker.purge(self._app, queue)
                for job_id in self._waiting(queue):
                    broker.announce(self._app, queue, job_id)

    def _waiting(self, queue: Queue) -> list[str]:
        return [job.id for job in self._store.queued() if self._route(job) == queue]

    def _route(self, job: Job) -> Queue:
        return self._worker_registry.route(job.submission.options.device)

    def _attempt(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                action()
            except Exception as error:  # each transport raises its own kinds
                log.warning("queued jobs wait for the next sweep: %s", error)

        self._thread.submit(attempt)
