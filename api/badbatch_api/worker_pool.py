"""Starts, restarts and stops the local worker processes of `badbatch serve`."""

import contextlib
import json
import logging
import os
import subprocess
import sys

from badbatch.contract.errors import BadInput
from badbatch_api.settings import BROKER_URL, DATABASE_URL, TOKEN, WORKER_TOKEN, ServiceConfig

STOP_SECONDS = 10.0  # for a worker to put its job back in the queue
SETUP_FAILED = 78  # the exit status of a worker that would fail again, as in sysexits.h

log = logging.getLogger(__name__)


class WorkerPool:
    """Keeps `size` workers running.

    A worker stops when its standard input closes, so none outlives even a killed `serve`.
    """

    def __init__(self, size: int, server: str, device: str, config: ServiceConfig) -> None:
        self._command = [sys.executable, "-m", "badbatch_worker", server, device]
        self._env = os.environ | {
            WORKER_TOKEN: config.worker_token,
            BROKER_URL: config.broker_url,
        }
        for secret in (TOKEN, DATABASE_URL, *(x for x in os.environ if x.startswith("AWS_"))):
            self._env.pop(secret, None)
        self._workers = [self._start() for _ in range(size)]
        self.error: BadInput | None = None  # the set-up error that ended the last worker

    def replace_dead(self) -> None:
        """Restarts the workers that crashed, and gives up on those that met a set-up error."""
        for worker in [each for each in self._workers if each.poll() is not None]:
            said, _ = worker.communicate()
            self._workers.remove(worker)
            if worker.returncode != SETUP_FAILED:
                log.warning("worker %d ended with status %d", worker.pid, worker.returncode)
                self._workers.append(self._start())
                continue
            error = BadInput(*json.loads(said.splitlines()[-1]))
            if self._workers:
                log.error("worker %d cannot work. %s %s", worker.pid, error.message, error.remedy)
            else:
                self.error = error

    def stop(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            assert worker.stdin
            worker.stdin.close()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(STOP_SECONDS)
            worker.kill()
            worker.wait()
            assert worker.stdout
            worker.stdout.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        # In its own session, a worker does not get the terminal's Ctrl-C: `serve` stops it.
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._env,
            start_new_session=True,
        )
