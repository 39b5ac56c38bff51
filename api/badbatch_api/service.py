"""`Service`: the state that all routes share, and the periodic sweeps.

Whatever two replicas must agree on is in the database, so each of them runs every sweep.
"""

import contextlib
import gc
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
from badbatch_api.store.erasing import Eraser
from badbatch_api.store.files import FileStore
from badbatch_api.store.job import Job, Status
from badbatch_api.store.jobs import JobStore
from badbatch_api.store.pairing import pair
from badbatch_api.store.reserve import Reserve
from badbatch_api.store.storage import Storage
from badbatch_api.store.tokens import TokenStore
from badbatch_api.waiters import Waiters
from badbatch_api.worker_registry import WorkerRegistry

SECONDS_PER_DAY = 86_400
WAITER_SECONDS = 0.1  # how late a waiting request may learn what another replica did
GARBAGE_SECONDS = 0.25  # a broken upload is garbage, with the piece that it was filling

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    config: ServiceConfig
    store: JobStore
    tokens: TokenStore
    files: FileStore
    eraser: Eraser
    reserve: Reserve | None  # None if nothing is kept on this host's disk
    worker_registry: WorkerRegistry
    dispatcher: Dispatcher
    waiters: Waiters = field(default_factory=Waiters)
    metrics: Metrics = field(default_factory=Metrics)

    @classmethod
    def open(cls, config: ServiceConfig) -> "Service":
        reserve = None
        try:
            if config.uses_data_folder:
                reserve = Reserve(config.data)
                reserve.is_disk_full()  # if it is, the database needs the reserve to open
        except OSError as error:
            raise unusable_folder(config.data, error.strerror) from error
        database = open_database(config.data, config.database_url)
        url, lease_seconds = config.storage_url, config.limits.lease_seconds
        storage = Storage.bucket(url) if url else Storage.folder(config.data)
        pair(database, storage)
        eraser = Eraser(database)
        eraser.keep_room()
        store = JobStore(database, lease_seconds)
        workers = WorkerRegistry(database, timeout=lease_seconds / 2)
        app = broker.connect(config.broker_url)
        dispatcher = Dispatcher(app, store, workers, config.has_embedded_broker)
        files = FileStore(database, storage)
        return cls(config, store, TokenStore(database), files, eraser, reserve, workers, dispatcher)

    async def look_up(self, query: Callable[..., T], *keys: str) -> T:
        """Runs a query for one row, without blocking the event loop.

        SQLite never makes a reader wait, so calling it directly is faster than using a thread.
        """
        if self.config.database_url:
            return await to_thread.run_sync(query, *keys)
        return query(*keys)

    def is_disk_full(self) -> bool:
        return self.reserve is not None and self.reserve.is_disk_full()

    def has_room_for(self, size: int) -> bool:
        if self.is_disk_full():
            return False
        if self.reserve and self.files.storage.is_local:
            return size <= self.reserve.free_bytes()
        return True

    def publish(self, job: Job) -> None:
        """Logs and counts a job's new status, and notifies the workers or the waiting requests."""
        log.info("job %s is %s", job.id, job.status.value)
        self.metrics.note(job)
        if job.status is Status.QUEUED:
            self.dispatcher.announce(job)
        elif job.status.ended:
            self.waiters.wake(job.id)

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
        """Runs the sweeps until the block ends, each in a thread, so that none delays another."""
        seconds = self.config.limits.sweep_seconds
        with contextlib.ExitStack() as sweeps:
            sweeps.enter_context(_collecting_garbage())
            sweeps.callback(self.dispatcher.close)
            for sweep in (self._requeue_lost, self._remove_old, self._tidy_database):
                sweeps.enter_context(_every(seconds, sweep))
            if self.config.database_url:
                sweeps.enter_context(_every(WAITER_SECONDS, self._wake_for_other_replicas))
            yield

    def _requeue_lost(self) -> None:
        for job in self.store.expire():
            log.warning("job %s lost its worker", job.id)
            self.metrics.leases_lost.inc()
            self.publish(job)
        self.dispatcher.resend_missing()

    def _remove_old(self) -> None:
        if days := self.config.limits.retention_days:
            for job in self.store.delete_ended(days * SECONDS_PER_DAY):
                log.info("job %s is past its retention, and was removed", job.id)
        self.files.expire(self.is_disk_full())
        self.files.delete_dropped()

    def _tidy_database(self) -> None:
        self.eraser.erase_deleted()
        self.eraser.keep_room()

    def _wake_for_other_replicas(self) -> None:
        if watched := self.waiters.watched():
            statuses = self.store.existing(watched)
            for job_id in watched:
                if job_id not in statuses or statuses[job_id].ended:
                    self.waiters.wake(job_id)


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """Collects garbage on a timer, and at no other moment.

    Python 3.11 may collect while it makes an object's `__dict__`, and let in another thread, which
    makes a second one over the same memory. That ends in a segmentation fault. Our threads share
    SQLAlchemy's columns and types, and each of those gets its `__dict__` in the first query.
    """
    gc.disable()
    gc.freeze()  # a collection then skips all that is imported
    try:
        with _every(GARBAGE_SECONDS, gc.collect):
            yield
    finally:
        gc.enable()


@contextlib.contextmanager
def _every(seconds: float, sweep: Callable[[], object]) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        last_fault = None
        # Waiting first lets live workers renew leases that ran out while the API was down.
        while not over.wait(seconds):
            try:
                sweep()
                last_fault = None
            except Exception as error:
                if type(error) is not last_fault:
                    log.warning("a sweep failed, and will be tried again: %s", error)
                last_fault = type(error)

    thread = threading.Thread(target=repeat, name=sweep.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
