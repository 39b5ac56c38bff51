"""Starts a process tree behind a barrier: it can change no file of the user's, and nothing remote.

The kernel confines single threads. So one thread of this process confines itself and starts the
command, and another answers the system calls that the first one's filter holds back.
"""

import contextlib
import errno
import functools
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from badbatch.processes import notifications, permit, refusals, seccomp
from badbatch.processes.file_gate import FileGate, landlock_abi
from badbatch.processes.network_gate import Access, NetworkGate
from badbatch.processes.notifications import HeldCall
from badbatch.processes.refusals import Refusal

MAX_HOLD_SECONDS = 10.0  # that a data set's thread waits for the script to come back for a batch
MAX_REFUSALS = 1000
_POLL_MILLISECONDS = 20


@functools.cache
def why_unavailable() -> str | None:
    """Says what this host lacks for a barrier, after trying one. None if it holds."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not landlock_abi():
        return "this kernel has no Landlock, which needs Linux 5.13 and `landlock` among its LSMs"
    if not seccomp.available():
        return "this kernel or architecture has no seccomp filters"
    with tempfile.TemporaryDirectory(prefix="badbatch-") as folder:
        scratch, canary = Path(folder, "scratch"), Path(folder, "canary").resolve()
        scratch.mkdir()
        command = [sys.executable, "-I", "-S", "-c", "import sys; open(sys.argv[1], 'w')"]
        try:
            with started([*command, canary], scratch, (), stderr=subprocess.DEVNULL) as process:
                process.wait()
        except OSError as error:
            return f"the kernel would not confine a process ({error.strerror})"
        if canary.exists():
            return "Landlock lets a write through"
        if not refusals.recorded(scratch):
            return "a process may not read its child's memory here (kernel.yama.ptrace_scope)"
    return None


@contextlib.contextmanager
def started(
    command: Sequence[str | Path],
    scratch: Path,
    writable: Sequence[Path],
    gates_network: bool = True,
    **options: Any,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts the command, which may write only to `scratch` and `writable`.

    `options` are those of `Popen`. The caller ends the tree, since no call of it is answered after
    the block.
    """
    files = FileGate([each.resolve() for each in (scratch, *writable)])
    listener, process = Future[int](), Future["subprocess.Popen[bytes]"]()
    network = NetworkGate(permit.Board(scratch), Future[int]())
    keeper = _Gatekeeper(files, network, scratch)
    answering = threading.Thread(target=keeper.serve, args=(listener,), daemon=True)

    def start() -> None:
        try:
            permit.mark(False)
            files.restrict()
            listener.set_result(seccomp.install(_rules(gates_network)))
            process.set_result(subprocess.Popen(command, **options))
        except BaseException as error:
            process.set_exception(error)
        keeper.is_done.wait()  # the child may ask to die with the thread that started it

    # No executor, since that refuses work once the script's interpreter has begun to exit.
    threads = [answering, threading.Thread(target=start, daemon=True)]
    for thread in threads:
        thread.start()
    try:
        network.script.set_result(process.result().pid)
        yield process.result()
    finally:
        listener.cancel()
        keeper.is_done.set()
        for thread in threads:
            thread.join()


def _rules(gates_network: bool) -> Iterator[seccomp.Rule]:
    yield seccomp.Deny("io_uring_setup", error=errno.ENOSYS)  # its requests pass no filter
    yield from seccomp.gaps_in_landlock(landlock_abi())
    yield from FileGate.rules()
    yield from NetworkGate.rules() if gates_network else ()


@dataclass(frozen=True)
class _Waiting:
    call: HeldCall
    peer: str
    loads: int
    deadline: float


@dataclass
class _Gatekeeper:
    """Answers the calls of one process tree."""

    files: FileGate
    network: NetworkGate
    scratch: Path
    is_done: threading.Event = field(default_factory=threading.Event)
    _listener: int = -1
    _waiting: list[_Waiting] = field(default_factory=list)
    _refused: set[Refusal] = field(default_factory=set)
    _given_up_at: int = -1  # the count of loads at which a wait last ended in vain

    def serve(self, listener: Future[int]) -> None:
        try:
            self._listener = listener.result()
        except CancelledError:  # the kernel refused the filter
            return
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        try:
            while not self.is_done.is_set():
                if poller.poll(_POLL_MILLISECONDS) and (x := notifications.receive(self._listener)):
                    self._judge(x)
                self._waiting = [each for each in self._waiting if not self._ends_wait(each)]
        finally:
            os.close(self._listener)  # from now on, each held call fails

    def _judge(self, call: HeldCall) -> None:
        if self.files.judges(call):
            path = self.files.refused_path(call)
            self._answer(call, Refusal("change", str(path)) if path else None)
        elif not (peer := self.network.outside_peer(call)):
            self._answer(call, None)
        elif (access := self.network.access(call.thread)) is Access.ON_NEXT_LOAD:
            loads = self.network.board.loads
            patience = 0 if loads == self._given_up_at else MAX_HOLD_SECONDS
            self._waiting.append(_Waiting(call, peer, loads, time.monotonic() + patience))
        else:
            self._answer(call, None if access is Access.GRANTED else Refusal("reach", peer))

    def _ends_wait(self, waiting: _Waiting) -> bool:
        if self.network.board.loads != waiting.loads:
            self._answer(waiting.call, None)
        elif time.monotonic() >= waiting.deadline:
            self._given_up_at = waiting.loads
            self._answer(waiting.call, Refusal("reach", waiting.peer))
        else:
            return False
        return True

    def _answer(self, call: HeldCall, refusal: Refusal | None) -> None:
        error = 0
        if refusal:
            # A rank that connects before its peer listens must try again, as it would anyway.
            error = errno.ECONNREFUSED if call.name == "connect" else errno.EACCES
            if refusal not in self._refused and len(self._refused) < MAX_REFUSALS:
                self._refused.add(refusal)
                refusals.record(refusal, self.scratch)
        notifications.answer(self._listener, call, error)
