"""Tells the barrier, from behind it, which of a script's threads may use the network.

The mark is the thread's scheduling policy, `SCHED_BATCH`. The kernel hands that on to each thread
and program that a marked thread starts, no shell resets it, and another process can read it.
"""

import contextlib
import mmap
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

_BOARD = struct.Struct("QQQ")
_SETTING_UP, _LOADS, _LOADER = (slice(n * 8, n * 8 + 8) for n in range(3))


class Board:
    """The script's state, in memory that the barrier shares with it."""

    def __init__(self, scratch: Path) -> None:
        with (scratch / "board").open("a+b") as file:
            file.truncate(_BOARD.size)
            self._memory = mmap.mmap(file.fileno(), _BOARD.size)
        self._process = os.getpid()

    @property
    def is_setting_up(self) -> bool:
        """Whether the script's own process has the network, as it does until its first batch."""
        return bool(self._get(_SETTING_UP))

    @is_setting_up.setter
    def is_setting_up(self, value: bool) -> None:
        self._set(_SETTING_UP, value)

    @property
    def loads(self) -> int:
        """How often the script has entered a data set's code."""
        return self._get(_LOADS)

    @property
    def loader(self) -> int:
        """The thread that is in a data set's code now, or 0."""
        return self._get(_LOADER)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Gives the network to this thread, and to the threads and programs that it starts."""
        if os.getpid() != self._process:  # a fork, which the board does not describe
            with marked(True):
                yield
            return
        before = self.loader
        self._set(_LOADS, self.loads + 1)
        self._set(_LOADER, threading.get_native_id())
        try:
            with marked(True):
                yield
        finally:
            self._set(_LOADER, before)

    def _get(self, field: slice) -> int:
        return int.from_bytes(self._memory[field], "little")

    def _set(self, field: slice, value: int) -> None:
        self._memory[field] = value.to_bytes(8, "little")


def is_marked(thread: int = 0) -> bool:
    return hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(thread) == os.SCHED_BATCH


def mark(is_permitted: bool) -> None:
    """Sets this thread's mark. Where that cannot be done, it stays as it was."""
    if is_permitted != is_marked() and hasattr(os, "SCHED_BATCH"):
        policy = os.SCHED_BATCH if is_permitted else os.SCHED_OTHER
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))


@contextlib.contextmanager
def marked(is_permitted: bool) -> Iterator[None]:
    before = is_marked()
    mark(is_permitted)
    try:
        yield
    finally:
        mark(before)
