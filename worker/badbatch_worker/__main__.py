"""A worker that `badbatch serve` starts. It stops when its standard input closes."""

import os
import signal
import sys
import threading

from badbatch.errors import BadbatchError
from badbatch_api.logs import log_to_stderr
from badbatch_api.settings import BROKER_URL, WORKER_TOKEN
from badbatch_worker.worker import consume


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    server, device = sys.argv[1:]
    log_to_stderr()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        consume(server, os.environ[WORKER_TOKEN], os.environ[BROKER_URL], device)
    except BadbatchError as error:
        sys.exit(f"badbatch: {error}")
