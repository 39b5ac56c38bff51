"""Keeps the broker's queues in step with the store."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

from badbatch_api import broker
from badbatch_api.protocol import QUEUES, Queue
from badbatch_api.roster import Roster
from badbatch_api.store.job import Job
from badbatch_api.store.jobs import JobStore

log = logging.getLogger(__name__)


class Dispatcher:
    """Only its one thread talks to the broker, so a frozen broker holds up no request."""

    def __init__(self, app: Celery, store: JobStore, roster: Roster) -> None:
        self._app, self._store, self._roster = app, store, roster
        self._thread = ThreadPoolExecutor(1, "dispatcher")

    def announce(self, job: Job) -> None:
        self._attempt(lambda: broker.announce(self._app, self._route(job), job.id))

    def replenish(self) -> None:
        """Makes up for messages that were lost, or that lie in a queue whose workers are gone."""
        self._attempt(self._replenish)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _replenish(self) -> None:
        for queue in QUEUES:
            # The embedded broker keeps delivered messages until a purge, so purge when idle too.
            if broker.depth(self._app, queue) < max(len(self._waiting(queue)), 1):
                broker.purge(self._app, queue)
                for job_id in self._waiting(queue):
                    broker.announce(self._app, queue, job_id)

    def _waiting(self, queue: Queue) -> list[str]:
        return [job.id for job in self._store.queued() if self._route(job) == queue]

    def _route(self, job: Job) -> Queue:
        return self._roster.route(job.submission.options.device)

    def _attempt(self, errand: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                errand()
            except Exception as error:  # each transport raises its own kinds
                log.warning("queued jobs wait for the next sweep: %s", error)

        self._thread.submit(attempt)
