"""Renews a running job's lease. Each heartbeat sends its progress, and learns of a cancel."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import httpx

from badbatch.client.remote.problem import Problem
from badbatch.contract.report import Progress
from badbatch_worker.api_client import Claim, JobUnavailable

BEAT_SECONDS = 0.5  # how stale progress may be, and how long a cancel may go unseen
STOPPED_BEFORE_START = Problem(
    code="stopped", message="It was stopped before it began.", remedy="Send it again."
)


@contextlib.contextmanager
def heartbeat(claim: Claim, stop: Callable[[], None]) -> Iterator[Callable[[Progress], None]]:
    """Sends heartbeats until the block ends, and yields the function that takes progress.

    It calls `stop` once if the job is cancelled or lost, and goes on while the job finishes.
    """
    over = threading.Event()
    latest: Progress | None = None

    def note(progress: Progress) -> None:
        nonlocal latest
        # The newest candidate must reach the API, even if later progress has none.
        best = latest.best if latest and progress.best is None else progress.best
        latest = progress.model_copy(update={"best": best})

    def beat() -> None:
        stopped = False
        while not over.wait(BEAT_SECONDS):
            if not _should_stop(claim, latest) or stopped:
                continue
            # A stop must reach the engine after its request. Progress shows that it has that.
            if latest:
                stop()
                stopped = True
            else:  # there is no result to wait for
                with contextlib.suppress(JobUnavailable, httpx.HTTPError):
                    claim.end(STOPPED_BEFORE_START)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield note
    finally:
        over.set()


def _should_stop(claim: Claim, progress: Progress | None) -> bool:
    try:
        return claim.heartbeat(progress).cancel
    except JobUnavailable:
        return True
    except httpx.HTTPError:
        return False  # the API may be restarting, and the lease outlasts that
