"""A small process that kills a job and removes its folder if the worker dies."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from badbatch_worker.sandbox import process_group
from badbatch_worker.sandbox.folder import remove


@contextlib.contextmanager
def reaper(leader: int, folder: Path) -> Iterator[None]:
    """Keeps a reaper for the process group of `leader` until the block ends."""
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
    os.read(sys.stdin.fileno(), 1)  # returns when the worker has ended, even by SIGKILL
    process_group.kill_all(int(sys.argv[1]))
    remove(Path(sys.argv[2]))
