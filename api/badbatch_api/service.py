"""The service's parts, and the upkeep that they need between requests."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from celery import Celery
from sqlalchemy.exc import DatabaseError

from badbatch.errors import BadInput
from badbatch_api import broker
from badbatch_api.settings import Settings
from badbatch_api.store.database import open_database
from badbatch_api.store.folders import Folders
from badbatch_api.store.job import Job, Status
from badbatch_api.store.jobs import JobStore
from badbatch_api.waiters import Waiters

SWEEP_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    settings: Settings
    store: JobStore
    folders: Folders
    queue: Celery
    waiters: Waiters = field(default_factory=Waiters)

    @classmethod
    def open(cls, settings: Settings) -> "Service":
        try:
            settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            folders = Folders(settings.data)
            store = JobStore(open_database(settings.database_url))
        except (OSError, DatabaseError) as error:
            reason = error.strerror if isinstance(error, OSError) else error.orig
            raise BadInput(
                "bad_data_folder",
                f"Jobs cannot be kept in {settings.data}: {reason}.",
                "Give --data a folder that you can write to.",
            ) from error
        return cls(settings, store, folders, broker.connect(settings.broker_url))

    def publish(self, job: Job) -> None:
        """Passes a transition on to whoever waits for it: the workers, or the job's pollers."""
        log.info("job %s is %s", job.id, job.status.value)
        if job.status is Status.QUEUED:
            broker.announce(self.queue, job.id)
        elif job.status.ended:
            self.waiters.wake(job.id)

    def sweep(self) -> None:
        """Brings back the jobs whose worker or message was lost."""
        for job in self.store.expire():
            log.warning("job %s lost its worker", job.id)
            self.publish(job)
        broker.replenish(self.queue, self.store.queued_ids)

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
        over = threading.Event()

        def keep_sweeping() -> None:
            # Waiting first lets live workers renew leases that ran out while the API was down.
            while not over.wait(SWEEP_SECONDS):
                try:
                    self.sweep()
                except Exception as error:
                    log.warning("the sweep failed, and will be tried again: %s", error)

        threading.Thread(target=keep_sweeping, name="sweeper", daemon=True).start()
        try:
            yield
        finally:
            over.set()
