"""Tracks which workers are alive, and chooses the queue for a job from that.

It is kept in memory: workers check in every few seconds, so a restarted API soon knows them all.
"""

import threading
import time
from collections.abc import Callable

from badbatch_api.protocol import Queue, WorkerInfo, queue_of


class WorkerRegistry:
    def __init__(self, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout, self._now = timeout, clock
        self._lock = threading.Lock()
        self._seen: dict[str, tuple[WorkerInfo, float]] = {}

    def check_in(self, worker: WorkerInfo) -> bool:
        """Records that a worker is alive. Returns whether it was not known before."""
        with self._lock:
            new = worker.id not in self._seen
            self._seen[worker.id] = worker, self._now()
        return new

    def check_out(self, worker: WorkerInfo) -> None:
        with self._lock:
            self._seen.pop(worker.id, None)

    def alive(self) -> list[WorkerInfo]:
        with self._lock:
            since = self._now() - self._timeout
            self._seen = {key: seen for key, seen in self._seen.items() if seen[1] >= since}
            return [worker for worker, _ in self._seen.values()]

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
        served = {queue_of(worker.device) for worker in self.alive()}
        return next((queue for queue in choices.get(device, ["cuda"]) if queue in served), None)
