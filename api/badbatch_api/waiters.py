"""Wakes the requests that wait for a job to end."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator


class Waiters:
    """The waiting requests. They wait on the event loop, and any thread may wake them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Callable[[], object], str] = {}
        self._shutting_down = False

    @contextlib.contextmanager
    def watch(self, job_id: str) -> Iterator[asyncio.Event]:
        """Yields an event that is set when the job ends.

        Enter this before reading the job's status, or an end between the two would be missed.
        """
        event, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            loop.call_soon_threadsafe(event.set)

        with self._lock:
            self._waiting[wake] = job_id
            if self._shutting_down:
                event.set()
        try:
            yield event
        finally:
            with self._lock:
                del self._waiting[wake]

    def watched(self) -> set[str]:
        with self._lock:
            return {*self._waiting.values()}

    def wake(self, job_id: str) -> None:
        with self._lock:
            for wake, watched in self._waiting.items():
                if watched == job_id:
                    wake()

    def wake_all(self) -> None:
        """Ends every wait, now and from now on, so that none holds up a shutdown."""
        with self._lock:
            self._shutting_down = True
            for wake in self._waiting:
                wake()
