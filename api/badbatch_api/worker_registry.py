"""Tracks which workers are alive, and chooses the queue for a job from that."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from badbatch_api.protocol import Queue, WorkerInfo, queue_of
from badbatch_api.store.database import exclusively
from badbatch_api.store.tables import workers


@dataclass(frozen=True)
class LiveWorkers:
    workers: Sequence[WorkerInfo]

    def route(self, device: str) -> Queue:
        """Returns the best queue that has a worker, for a job that asks for `device`."""
        return self._queue_with_worker(device) or queue_of(device)

    def waiting_reason(self, device: str) -> str | None:
        """Says why no worker can take a job that asks for `device`. None if one can."""
        if self._queue_with_worker(device):
            return None
        if queue_of(device) == "cuda":
            return "No GPU worker is alive. Start one, or send the job again with device=cpu."
        return "No worker is alive. The job will start when one is."

    def _queue_with_worker(self, device: str) -> Queue | None:
        # A GPU's host has a CPU too, but a job that needs no GPU should not keep one busy.
        choices: dict[str, list[Queue]] = {"auto": ["cuda", "cpu"], "cpu": ["cpu", "cuda"]}
        served = {queue_of(worker.device) for worker in self.workers}
        return next((queue for queue in choices.get(device, ["cuda"]) if queue in served), None)


class WorkerRegistry:
    """It is in the database, since a worker's check-ins may go to any replica."""

    def __init__(
        self, database: sa.Engine, timeout: float, clock: Callable[[], float] = time.time
    ) -> None:
        self._database, self._timeout, self._now = database, timeout, clock

    def check_in(self, worker: WorkerInfo) -> bool:
        """Records that a worker is alive. Returns whether it was not known to be."""
        row = worker.model_dump(include={"id", "device", "confined"}) | {"seen_at": self._now()}
        with exclusively(self._database) as connection:
            connection.execute(workers.delete().where(~self._is_alive()))
            known = connection.execute(workers.delete().where(workers.c.id == worker.id)).rowcount
            connection.execute(workers.insert(), row)
        return not known

    def check_out(self, worker: WorkerInfo) -> None:
        with self._database.begin() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker.id))

    def alive(self) -> LiveWorkers:
        with self._database.connect() as connection:
            rows = connection.execute(workers.select().where(self._is_alive())).mappings()
            return LiveWorkers([WorkerInfo.model_validate(dict(row)) for row in rows])

    def _is_alive(self) -> sa.ColumnElement[bool]:
        return workers.c.seen_at >= self._now() - self._timeout
