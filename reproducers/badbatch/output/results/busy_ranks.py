"""Keeps the ranks of a failed run alive while one of them is still diagnosing.

A launcher ends all ranks as soon as one exits with an error. So a rank that has work to do leaves
a file in the result folder, and the others wait until it is gone.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

BEAT_SECONDS = 0.2
STALE_SECONDS = 20.0  # a file that nobody touches any more is of a rank that was killed


def announce(out: Path, rank: str) -> None:
    """Marks the rank as busy. The script's process calls it, before its exit alerts the peers."""
    with contextlib.suppress(OSError):
        out.mkdir(parents=True, exist_ok=True)
        _marker(out, rank).touch()


@contextlib.contextmanager
def busy(out: Path, rank: str | None) -> Iterator[None]:
    if rank is None:
        yield
        return
    is_done = threading.Event()

    def beat() -> None:
        while not is_done.wait(BEAT_SECONDS):
            announce(out, rank)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
        _marker(out, rank).unlink(missing_ok=True)


def wait_for_others(out: Path) -> None:
    while any(map(_is_fresh, out.glob(_marker(out, "*").name))):
        time.sleep(BEAT_SECONDS)


def _marker(out: Path, rank: str) -> Path:
    return out / f".rank{rank}.diagnosing"


def _is_fresh(marker: Path) -> bool:
    try:
        return time.time() - marker.stat().st_mtime < STALE_SECONDS
    except OSError:
        return False
