"""Polls a running job against its limits, and stops it when it exceeds one.

The engine is first asked to stop, so that the job keeps its best result. It is killed only if it
stays over a limit, or does not finish.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from badbatch_worker.sandbox import process_group
from badbatch_worker.sandbox.folder import disk_exceeds
from badbatch_worker.sandbox.limits import DISK, MEMORY, PROCESSES, SECONDS, JobLimits

POLL_SECONDS = 0.1
GRACE_SECONDS = 5.0  # for the engine to confirm and test what it has
EXIT_SECONDS = 30.0  # for it to have written its files, which may hold a large model
MAX_POLLS_OVER_LIMIT = 10  # at which the kept processes alone may be over a limit
KEPT_PROCESSES = 2  # the oldest processes: the engine and its tester, which make the results
FORK_BOMB_FACTOR = 4  # times the process limit, beyond which the whole group is killed at once


class Watchdog:
    """Watches a job from a thread, and kills all of its processes when the `with` block ends."""

    def __init__(
        self, leader: int, folder: Path, limits: JobLimits, stop: Callable[[float], None]
    ) -> None:
        self.exceeded: str | None = None  # the variable of the first limit that was exceeded
        self._leader, self._folder, self._limits, self._stop = leader, folder, limits, stop
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        if not self.exceeded and disk_exceeds(self._folder, (), self._limits.job_disk):
            self.exceeded = DISK  # it was filled after the last poll

    def _watch(self) -> None:
        try:
            deadline = time.monotonic() + self._limits.job_seconds
            while not self.exceeded and not self._over.wait(POLL_SECONDS):
                late, processes = time.monotonic() > deadline, process_group.members(self._leader)
                self.exceeded = SECONDS if late else self._exceeded_limit(processes, self._limits)
            if self.exceeded:
                self._stop_job()
        finally:
            # Even if this thread fails, no process of the job may run on unwatched.
            process_group.kill_all(self._leader)

    def _stop_job(self) -> None:
        # The stop comes first, or the engine would take the death of a trial for the user's bug.
        self._stop(GRACE_SECONDS)
        # The result files need room, even if the disk limit is the one that was exceeded.
        limits = self._limits.model_copy(update={"job_disk": 2 * self._limits.job_disk})
        deadline, polls_over_limit = time.monotonic() + EXIT_SECONDS, 0
        while not self._over.wait(POLL_SECONDS) and time.monotonic() < deadline:
            processes = process_group.members(self._leader)
            if self._exceeded_limit(processes, limits):
                polls_over_limit += not self._kill_trials(processes, limits)
                is_fork_bomb = len(processes) > FORK_BOMB_FACTOR * limits.job_processes
                if is_fork_bomb or polls_over_limit == MAX_POLLS_OVER_LIMIT:
                    return

    def _kill_trials(self, processes: list[psutil.Process], limits: JobLimits) -> bool:
        """Kills processes until the rest are within the limits, and returns whether they are.

        The engine's own children are killed only if that is needed, so that a new trial does not
        die for the processes that an earlier one left.
        """
        engine_and_children = process_group.with_children(self._leader, processes)
        for kept in (engine_and_children, processes[:KEPT_PROCESSES]):
            if fits := not self._exceeded_limit(kept, limits):
                break
        process_group.kill(set(processes) - set(kept))
        return fits

    def _exceeded_limit(self, processes: list[psutil.Process], limits: JobLimits) -> str | None:
        if len(processes) > limits.job_processes:
            return PROCESSES
        if process_group.memory_exceeds(processes, limits.job_memory):
            return MEMORY
        if disk_exceeds(self._folder, (each.pid for each in processes), limits.job_disk):
            return DISK
        return None
