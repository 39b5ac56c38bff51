"""Replaces this process's program with another, which keeps its id, its parent and its signals.

So nothing stands between a launcher and the script, and the script's GPU memory is free for the
program that follows it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in Python
import contextlib
import ctypes
import gc
import io
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

_LAST_TO_GO = "badbatch_successor"


def become(command: Sequence[str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name != "posix":  # its `exec` starts a new process, and does not wait for it
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execvp(command[0], [*command])


def end_with(status: int) -> int:
    """Dies of the signal that a status below zero stands for, or else returns the status."""
    if status < 0 and os.name == "posix":
        sys.stdout.flush()
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


class Beginning:
    """What this process began with. Its successor gets that, whatever a script has made of it."""

    def __init__(self) -> None:
        self._folder, self._environment = os.getcwd(), dict(os.environ)
        self._outputs = {number: os.dup(number) for number in (1, 2)}

    def succeed_now(self, command: Sequence[str], kept: Collection[int]) -> None:
        """Starts the successor at once, after writing out what open files have buffered."""
        for each in gc.get_objects():
            with contextlib.suppress(Exception):
                if issubclass(type(each), io.IOBase):
                    each.flush()
        self._starter(command, kept)()

    def succeed_at_exit(self, command: Sequence[str], kept: Collection[int]) -> None:
        """Starts it once Python has joined the threads, run the exit handlers and closed the files.

        The attributes of `sys` are the last objects that Python lets go of.
        """
        setattr(sys, _LAST_TO_GO, _WhenFreed(self._starter(command, kept)))

    def _starter(self, command: Sequence[str], kept: Collection[int]) -> Callable[[], None]:
        """Returns a function that needs no module's variables, since those are gone by then.

        Of all descriptors beside the standard ones, the successor gets only those in `kept`.
        """
        flushes = [x.flush for x in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if x]
        steps: list[tuple[Any, ...]] = [(gc.collect,)]
        steps += [(flush,) for flush in flushes]
        steps += [(os.dup2, ours, standard) for standard, ours in self._outputs.items()]
        steps += [(os.chdir, self._folder)]
        if os.name == "posix":
            steps.insert(1, (ctypes.CDLL(None).fflush, None))
            steps += [(os.set_inheritable, x, x in kept) for x in _descriptors()]
            steps += [(signal.setitimer, signal.ITIMER_REAL, 0)]
            steps += [(_signal.pthread_sigmask, int(signal.SIG_SETMASK), ())]
            steps += [(os.execve, command[0], command, self._environment)]
        else:
            steps += [(os.spawnve, os.P_WAIT, command[0], _quoted(command), self._environment)]

        def start() -> None:
            for function, *arguments in steps:
                try:
                    function(*arguments)
                except Exception:  # such as a stream that the script has closed
                    continue

        return start


class _WhenFreed:
    def __init__(self, act: Callable[[], None]) -> None:
        self._act, self._getpid, self._process = act, os.getpid, os.getpid()

    def __del__(self) -> None:
        if self._getpid() == self._process:  # an exit handler may fork
            self._act()


def _descriptors() -> list[int]:
    return [number for number in map(int, os.listdir("/dev/fd")) if number > 2]


def _quoted(command: Sequence[str]) -> list[str]:
    return [subprocess.list2cmdline([word]) for word in command]
