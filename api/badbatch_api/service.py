"""The service's parts, and the upkeep that they need between requests."""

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
from badbatch_api.roster import Roster
from badbatch_api.settings import ServiceConfig
from badbatch_api.store.database import open_database, unusable_folder
from badbatch_api.store.folders import Folders
from badbatch_api.store.job import Job, Status
from badbatch_api.store.jobs import JobStore
from badbatch_api.store.tokens import TokenStore
from badbatch_api.waiters import Waiters

SECONDS_PER_DAY = 86_400

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    config: ServiceConfig
    store: JobStore
    tokens: TokenStore
    folders: Folders
    roster: Roster
    dispatcher: Dispatcher
    waiters: Waiters = field(default_factory=Waiters)
    metrics: Metrics = field(default_factory=Metrics)
    admission: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def open(cls, config: ServiceConfig) -> "Service":
        database = open_database(config.data, config.database_url)
        store = JobStore(database, config.limits.lease_seconds)
        try:
            folders = Folders(config.data)
            folders.recover(store.has)
        except OSError as error:
            raise unusable_folder(config.data, error.strerror) from error
        roster = Roster(patience=config.limits.lease_seconds / 2)
        dispatcher = Dispatcher(broker.connect(config.broker_url), store, roster)
        return cls(config, store, TokenStore(database), folders, roster, dispatcher)

    async def look_up(self, query: Callable[..., T], *keys: str) -> T:
        """Reads one row. SQLite never makes a reader wait, and beats a hop to a thread."""
        if self.config.database_url:
            return await to_thread.run_sync(query, *keys)
        return query(*keys)

    def publish(self, job: Job) -> None:
        """Passes a transition on to whoever waits for it: the workers, or the job's pollers."""
        log.info("job %s is %s", job.id, job.status.value)
        self.metrics.note(job)
        if job.status is Status.QUEUED:
            self.dispatcher.announce(job)
        elif job.status.ended:
            self.waiters.wake(job.id)

    def sweep(self) -> None:
        """Brings back the jobs whose worker or message was lost, and removes the old ones."""
        for job in self.store.expire():
            log.warning("job %s lost its worker", job.id)
            self.metrics.leases_lost.inc()
            self.publish(job)
        self.dispatcher.replenish()
        if days := self.config.limits.retention_days:
            for job in self.store.delete_ended(days * SECONDS_PER_DAY):
                self.folders.remove(job.id)
                log.info("job %s is past its retention, and was removed", job.id)

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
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
