"""`Service`: the state that all routes share, and the periodic sweep for lost and old jobs."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from anyio import to_thread

from badbatch_api import broker
from badbatch_api.dispatch import Dispatcher
from badbatch_api.metrics import Metrics
from badbatch_api.settings import ServiceConfig
from badbatch_api.store.database import open_database, unusable_folder
from badbatch_api.store.folders import Folders
from badbatch_api.store.job import Job, Status
from badbatch_api.store.jobs import JobStore
from badbatch_api.store.reserve import Reserve
from badbatch_api.store.tokens import TokenStore
from badbatch_api.waiters import Waiters
from badbatch_api.worker_registry import WorkerRegistry

SECONDS_PER_DAY = 86_400

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    config: ServiceConfig
    store: JobStore
    tokens: TokenStore
    folders: Folders
    reserve: Reserve
    worker_registry: WorkerRegistry
    dispatcher: Dispatcher
    waiters: Waiters = field(default_factory=Waiters)
    metrics: Metrics = field(default_factory=Metrics)
    admission: threading.Lock = field(default_factory=threading.Lock)  # held to add a job

    @classmethod
    def open(cls, config: ServiceConfig) -> "Service":
        try:
            folders, reserve = Folders(config.data), Reserve(config.data)
            reserve.is_disk_full()  # if it is, the database needs the reserve to open
        except OSError as error:
            raise unusable_folder(config.data, error.strerror) from error
        database = open_database(config.data, config.database_url)
        store = JobStore(database, config.limits.lease_seconds)
        try:
            folders.recover(store.has)
        except OSError as error:
            raise unusable_folder(config.data, error.strerror) from error
        worker_registry = WorkerRegistry(timeout=config.limits.lease_seconds / 2)
        dispatcher = Dispatcher(broker.connect(config.broker_url), store, worker_registry)
        return cls(
            config, store, TokenStore(database), folders, reserve, worker_registry, dispatcher
        )

    async def look_up(self, query: Callable[..., T], *keys: str) -> T:
        """Runs a query for one row, without blocking the event loop.

        SQLite never makes a reader wait, so calling it directly is faster than using a thread.
        """
        if self.config.database_url:
            return await to_thread.run_sync(query, *keys)
        return query(*keys)

    def publish(self, job: Job) -> None:
        """Logs and counts a job's new status, and notifies the workers or the waiting requests."""
        log.info("job %s is %s", job.id, job.status.value)
        self.metrics.note(job)
        if job.status is Status.QUEUED:
            self.dispatcher.announce(job)
        elif job.status.ended:
            self.waiters.wake(job.id)

    def sweep(self) -> None:
        """Queues again the jobs whose worker or message was lost, and removes the old ones."""
        self.reserve.is_disk_full()
        for job in self.store.expire():
            log.warning("job %s lost its worker", job.id)
            self.metrics.leases_lost.inc()
            self.publish(job)
        self.dispatcher.resend_missing()
        if days := self.config.limits.retention_days:
            for job in self.store.delete_ended(days * SECONDS_PER_DAY):
                self.folders.remove(job.id)
                log.info("job %s is past its retention, and was removed", job.id)

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
        """Calls `sweep` from a background thread until the block ends."""
        over = threading.Event()

        def keep_sweeping() -> None:
            # Waiting first lets live workers renew leases that ran out while the API was down.
            while not over.wait(self.config.limits.sweep_seconds):
                try:
                    self.sweep()
                except Exception as error:
                    log.warning("the sweep failed, and will be tried again: %s", error)

        sweeper = threading.Thread(target=keep_sweeping, name="sweeper", daemon=True)
        sweeper.start()
        try:
            yield
        finally:
            over.set()
            sweeper.join()
            self.dispatcher.close()
