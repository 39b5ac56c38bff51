"""The workers that are alive, and so the queue that a job should wait in.

It is kept in memory: workers check in every few seconds, so a restarted API soon knows them all.
"""

import threading
import time
from collections.abc import Callable

from badbatch_api.protocol import Presence, Queue, queue_of


class Roster:
    def __init__(self, patience: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._patience, self._now = patience, clock
        self._lock = threading.Lock()
        self._seen: dict[str, tuple[Presence, float]] = {}

    def check_in(self, worker: Presence) -> bool:
        """Whether the worker is new here."""
        with self._lock:
            new = worker.id not in self._seen
            self._seen[worker.id] = worker, self._now()
        return new

    def check_out(self, worker: Presence) -> None:
        with self._lock:
            self._seen.pop(worker.id, None)

    def alive(self) -> list[Presence]:
        with self._lock:
            since = self._now() - self._patience
            self._seen = {key: seen for key, seen in self._seen.items() if seen[1] >= since}
            return [worker for worker, _ in self._seen.values()]

    def route(self, device: str) -> Queue:
        """The best queue that has a worker, for a job that asks for `device`."""
        return self._served(device) or queue_of(device)

    def obstacle(self, device: str) -> str | None:
        """Why no worker can take such a job, if that is so."""
        if self._served(device):
            return None
        if queue_of(device) == "cuda":
            return "No GPU worker is alive. Start one, or send the job again with device=cpu."
        return "No worker is alive. The job will start when one is."

    def _served(self, device: str) -> Queue | None:
        # A GPU's host has a CPU too, but a job that needs no GPU should not keep one busy.
        choices: dict[str, list[Queue]] = {"auto": ["cuda", "cpu"], "cpu": ["cpu", "cuda"]}
        served = {queue_of(worker.device) for worker in self.alive()}
        return next((queue for queue in choices.get(device, ["cuda"]) if queue in served), None)
