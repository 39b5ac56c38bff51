"""A process that outlives a killed worker just long enough to end its job and clear up."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from badbatch_worker.sandbox import tree
from badbatch_worker.sandbox.folder import remove


@contextlib.contextmanager
def warden(leader: int, folder: Path) -> Iterator[None]:
    command = [sys.executable, "-m", __name__, str(leader), str(folder)]
    # In a session of its own, it survives a signal to the worker's whole group.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    os.read(sys.stdin.fileno(), 1)  # returns when the worker is gone, however it went
    tree.kill_all(int(sys.argv[1]))
    remove(Path(sys.argv[2]))
