"""Holds a running job to its limits, as gently as will do, so that it keeps its result."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from badbatch_worker.sandbox import tree
from badbatch_worker.sandbox.folder import disk_exceeds
from badbatch_worker.sandbox.limits import DISK, MEMORY, PROCESSES, SECONDS, JobLimits

POLL_SECONDS = 0.1
GRACE_SECONDS = 5.0  # for the engine to confirm and test what it has
LAST_SECONDS = 30.0  # for it to have written its files, which may hold a large model
STRIKES = 10  # looks that may find the spared processes over a limit by themselves
SPARED = 2  # the oldest processes: the engine and its tester, which make the results
RUNAWAY = 4  # times the process limit, at which killing them one by one has lost the race


class Watchdog:
    """Watches for as long as its `with` block lasts."""

    def __init__(
        self, leader: int, folder: Path, limits: JobLimits, stop: Callable[[float], None]
    ) -> None:
        self.breached: str | None = None  # the setting of the first limit that was passed
        self._leader, self._folder, self._limits, self._stop = leader, folder, limits, stop
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        if not self.breached and disk_exceeds(self._folder, (), self._limits.job_disk):
            self.breached = DISK  # since the last look

    def _watch(self) -> None:
        try:
            deadline = time.monotonic() + self._limits.job_seconds
            while not self.breached and not self._over.wait(POLL_SECONDS):
                late, processes = time.monotonic() > deadline, tree.members(self._leader)
                self.breached = SECONDS if late else self._excess(processes, self._limits)
            if self.breached:
                self._wind_up()
        finally:
            tree.kill_all(self._leader)  # however the watch ends, nothing runs on unwatched

    def _wind_up(self) -> None:
        # The stop comes first, or the engine would take the death of a trial for the user's bug.
        self._stop(GRACE_SECONDS)
        # The result files need room, even if the disk limit is the one that was exceeded.
        limits = self._limits.model_copy(update={"job_disk": 2 * self._limits.job_disk})
        deadline, strikes = time.monotonic() + LAST_SECONDS, 0
        while not self._over.wait(POLL_SECONDS) and time.monotonic() < deadline:
            processes = tree.members(self._leader)
            if self._excess(processes, limits):
                strikes += not self._cull(processes, limits)
                if strikes == STRIKES or len(processes) > RUNAWAY * limits.job_processes:
                    return

    def _cull(self, processes: list[psutil.Process], limits: JobLimits) -> bool:
        """Says whether the rest fit. A new trial is not killed for what an earlier one left."""
        for kept in (tree.with_children(self._leader, processes), processes[:SPARED]):
            if fits := not self._excess(kept, limits):
                break
        tree.kill(set(processes) - set(kept))
        return fits

    def _excess(self, processes: list[psutil.Process], limits: JobLimits) -> str | None:
        if len(processes) > limits.job_processes:
            return PROCESSES
        if tree.memory_exceeds(processes, limits.job_memory):
            return MEMORY
        if disk_exceeds(self._folder, (each.pid for each in processes), limits.job_disk):
            return DISK
        return None
