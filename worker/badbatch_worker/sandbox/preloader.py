"""Forks each job's engine from a process that has imported torch, and has never seen an upload.

That process is told only a job's policy. Its fork confines itself before it reads any request.
"""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from badbatch.processes.child import Start
from badbatch_worker.sandbox.policy import Policy, environment

MESSAGE_BYTES = 1 << 18
_PROGRAM = "from badbatch_worker.sandbox.preloaded import main; main()"

log = logging.getLogger(__name__)


class NotPreloaded(Exception):
    """The preloaded process has died, or is not safe to fork."""


class Preloader:
    def __init__(self, modules: Sequence[str], gpu: bool) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps({"modules": modules, "gpu": gpu})],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment(Path(os.devnull)),
                start_new_session=True,
            )
        self._is_ready = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def forking(self, policy: Policy, env: Mapping[str, str], home: Path, scratch: str) -> Start:
        """Waits until the imports are done, and returns the way to start a confined engine."""
        if not self._is_ready:
            said = self.ask(None)
            for warning in said["warnings"]:
                log.warning("%s", warning)
            if said["unsafe"]:
                raise NotPreloaded(said["unsafe"])
            self._is_ready = True
        job = {"policy": asdict(policy), "env": env, "home": str(home), "scratch": scratch}
        return lambda streams: Fork(self, self.ask(job, streams))

    def ask(self, question: Any, descriptors: Sequence[int] = ()) -> Any:
        with self._lock, contextlib.suppress(OSError, ValueError):
            socket.send_fds(self._socket, [json.dumps(question).encode()], descriptors)
            return json.loads(self._socket.recv(MESSAGE_BYTES))
        raise NotPreloaded("its process has ended")

    def close(self) -> None:
        self._socket.close()
        self._process.terminate()
        self._process.wait()


class Fork:
    """What `subprocess.Popen` would give, for a process whose parent is the preloaded one."""

    def __init__(self, parent: Preloader, pid: int) -> None:
        self.pid, self._parent = pid, parent
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            try:
                self._status = self._parent.ask(self.pid)
            except NotPreloaded:
                self._status = -signal.SIGKILL  # nobody is left who could tell
        return self._status

    def kill(self) -> None:
        if self._status is None:  # it has not been reaped, so the id is still its own
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
