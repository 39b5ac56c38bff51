"""Calls a function in a child process that is trusted as this one is, and so may send pickles."""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable

from badbatch.processes.channel import Channel, Codec
from badbatch.processes.child import Child, Streams, python_command, running

PICKLE = Codec(pickle.dumps, pickle.loads, sys.maxsize)

Function = Callable[[Channel], object]


def call_in_child(function: Function, fork: bool = True) -> Child:
    """Calls it with the channel to its parent. In anything but a fork, it must be picklable."""
    if fork and hasattr(os, "fork"):
        return Child(lambda streams: _Fork(function, streams), PICKLE)
    child = Child(running(python_command(__name__)), PICKLE)
    child.send(sys.path)  # by itself, since the next message may need it to be unpickled
    child.send(function)
    return child


def main() -> None:
    parent = Channel.to_parent(PICKLE)
    sys.path[:] = parent.receive()
    parent.receive()(parent)


class _Fork:
    def __init__(self, function: Function, streams: Streams) -> None:
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid:
            return
        try:
            for standard, descriptor in enumerate(streams):
                os.dup2(descriptor, standard)
                os.close(descriptor)
            function(Channel.to_parent(PICKLE))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self._status is None:  # it has not been reaped, so the id is still its own
            os.kill(self.pid, signal.SIGKILL)
