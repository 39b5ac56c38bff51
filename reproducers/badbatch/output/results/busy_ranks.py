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
SETTLE_SECONDS = 0.5  # in which ranks that fail together have all left their marks
STALE_SECONDS = 20.0  # a file that nobody touches any more is of a rank that was killed


def announce(out: Path, rank: str) -> None:
    """Marks the rank as busy. The script's process calls it, before its exit alerts the peers."""
    with contextlib.suppress(OSError):
        out.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), _marker(out, rank).open("x") as marker:
            marker.write(f"{time.time():.6f} {rank}")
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


def is_chosen(out: Path, rank: str) -> bool:
    """Returns whether this rank was the first to be marked. Any other takes its mark away."""
    time.sleep(SETTLE_SECONDS)
    marked, is_first = [*filter(_is_fresh, out.glob(_marker(out, "*").name))], True
    with contextlib.suppress(OSError):
        is_first = min(marked, key=Path.read_text, default=None) in (None, _marker(out, rank))
    if not is_first:
        _marker(out, rank).unlink(missing_ok=True)
    return is_first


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
