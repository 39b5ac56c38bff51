"""The entry point of a worker that `badbatch serve` starts. It stops when its stdin closes.

A set-up error is written to standard output, as JSON, and has an exit status of its own.
"""

import json
import os
import signal
import sys
import threading

from badbatch.contract.errors import BadbatchError
from badbatch_api.logs import log_to_stderr
from badbatch_api.settings import BROKER_URL, WORKER_TOKEN
from badbatch_api.worker_pool import SETUP_FAILED
from badbatch_worker.worker import consume


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    server, device = sys.argv[1:]
    to_serve = os.dup(1)
    os.dup2(2, 1)  # what a library prints must not fill that pipe
    log_to_stderr()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        consume(server, os.environ[WORKER_TOKEN], os.environ[BROKER_URL], device)
    except BadbatchError as error:
        if error.code in ("no_server", "no_broker"):  # an outage may end, so `serve` restarts us
            sys.exit(f"badbatch: {error}")
        os.write(to_serve, f"\n{json.dumps(error.args)}".encode())
        sys.exit(SETUP_FAILED)
