"""Starts a child process, hears its messages, bounds the wait for them, and ends it.

The child calls `Channel.to_parent` first. All that it prints from then on is its `output`.
"""

import contextlib
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple, Protocol

from badbatch.processes import bootstrap
from badbatch.processes.channel import JSON, Channel, Codec

POLL_SECONDS = 0.05
OUTPUT_TAIL = 64 << 10

# `-c` puts the working folder on the path, where it must not shadow our imports. And a process of
# ours is no part of a job that `run` follows.
_MAIN = (
    "import os, sys; sys.path[:] = filter(None, sys.path); "
    f"os.environ.pop({bootstrap.VARIABLE!r}, None); "
    "from {} import main; main()"
)
_SIGNALS = {each.value: each.name for each in signal.Signals}
_END = object()


class Streams(NamedTuple):
    """The descriptors that a child gets."""

    stdin: int
    stdout: int
    stderr: int


class Process(Protocol):
    """The part of `subprocess.Popen` that is needed."""

    pid: int

    def poll(self) -> int | None: ...
    def kill(self) -> None: ...


Start = Callable[[Streams], Process]


def python_command(module: str, *arguments: object) -> list[str]:
    """Returns a command that calls `main` of one of our modules."""
    return [sys.executable, "-c", _MAIN.format(module), *map(str, arguments)]


def running(command: Sequence[str], **options: Any) -> Start:
    """`options` are those of `Popen`."""
    return lambda streams: subprocess.Popen(command, **streams._asdict(), **options)


class Child:
    """A running child. Closing it kills it, with its process group if it leads one."""

    def __init__(self, start: Start, codec: Codec = JSON, output: IO[bytes] | None = None) -> None:
        self._output = output or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        (its_input, ours_out), (ours_in, its_output) = os.pipe(), os.pipe()
        self._channel = Channel(ours_in, ours_out, codec)
        try:
            self._process = start(Streams(its_input, its_output, self._output.fileno()))
        finally:
            os.close(its_input)
            os.close(its_output)
        self._messages = queue.SimpleQueue[Any]()
        self._room = threading.Semaphore()  # for one message, so that no child can flood us
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def has_message(self) -> bool:
        return not self._messages.empty()

    def send(self, message: Any) -> None:
        self._channel.send(message)

    def receive(
        self, seconds: float = math.inf, meanwhile: Callable[[], None] = lambda: None
    ) -> Any:
        """Returns the next message. `meanwhile` is called often, and may raise to end the wait.

        Raises `TimeoutError`, or `EOFError` once the child has ended or has sent nonsense.
        """
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=POLL_SECONDS)
                break
            meanwhile()
            if time.monotonic() > deadline:
                raise TimeoutError
        if message is _END:
            self._messages.put(_END)
            raise EOFError
        self._room.release()
        return message

    def wait(self, seconds: float = math.inf) -> int | None:
        """Returns the exit status, or None if the child is still running after that long."""
        deadline, pause = time.monotonic() + seconds, 0.001
        while (status := self._process.poll()) is None and time.monotonic() < deadline:
            time.sleep(pause := min(1.2 * pause, POLL_SECONDS))
        return status

    def output(self, most: int = OUTPUT_TAIL) -> str:
        """Returns the end of what the child has printed."""
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - most))
        return self._output.read().decode(errors="replace")

    def clear_output(self) -> None:
        self._output.seek(0)  # the child shares this position
        self._output.truncate()

    def close(self) -> None:
        if self._output.closed:
            return
        # A group's id is not used again while it has members, so this reaches only our own.
        with contextlib.suppress(AttributeError, ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()  # a dead CUDA context can hang or abort an orderly exit
        self.wait()
        self._output.close()
        self._channel.outgoing.close()
        self._room.release()

    def _listen(self) -> None:
        # Whatever cannot be decoded ends the line, as the child's death does.
        with self._channel.incoming, contextlib.suppress(Exception):
            while self._room.acquire() and not self._output.closed:
                self._messages.put(self._channel.receive())
        self._messages.put(_END)


def how_it_ended(status: int) -> str:
    """Returns "SIGABRT" or "exit status 3"."""
    return _SIGNALS.get(-status, f"exit status {status}")
