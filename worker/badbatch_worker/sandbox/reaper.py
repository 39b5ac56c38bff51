"""A small process that removes a folder, and kills the job in it, if the worker dies."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from badbatch_worker.sandbox import process_group
from badbatch_worker.sandbox.folder import remove


@contextlib.contextmanager
def reaper(folder: Path, *leaders: int) -> Iterator[None]:
    """Keeps a reaper for the folder, and the process groups of `leaders`, until the block ends."""
    command = [sys.executable, "-m", __name__, str(folder), *map(str, leaders)]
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
    for leader in sys.argv[2:]:
        process_group.kill_all(int(leader))
    remove(Path(sys.argv[1]))
