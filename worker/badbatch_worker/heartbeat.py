"""Keeps a job's lease. Each beat carries progress out, and brings word of a cancel back."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import httpx

from badbatch.remote.problem import Problem
from badbatch.report import Progress
from badbatch_worker.api import Claim, NotOurs

BEAT_SECONDS = 0.5  # how stale progress may be, and how long a cancel may go unseen
NOT_BEGUN = Problem(
    code="stopped", message="It was stopped before it began.", remedy="Send it again."
)


@contextlib.contextmanager
def heartbeat(claim: Claim, stop: Callable[[], None]) -> Iterator[Callable[[Progress], None]]:
    """Beats until the block ends, and yields the function that takes progress.

    It calls `stop` once if the job is cancelled or lost, and beats on while the job winds up.
    """
    over = threading.Event()
    latest: Progress | None = None

    def note(progress: Progress) -> None:
        nonlocal latest
        # The newest candidate must reach the API, even if later progress overtakes it.
        best = latest.best if latest and progress.best is None else progress.best
        latest = progress.model_copy(update={"best": best})

    def beat() -> None:
        stopped = False
        while not over.wait(BEAT_SECONDS):
            if not _unwanted(claim, latest) or stopped:
                continue
            # Progress shows that the engine has its request, which a stop must not overtake.
            if latest:
                stop()
                stopped = True
            else:  # there is no result to wait for
                with contextlib.suppress(NotOurs, httpx.HTTPError):
                    claim.end(NOT_BEGUN)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield note
    finally:
        over.set()


def _unwanted(claim: Claim, progress: Progress | None) -> bool:
    try:
        return claim.heartbeat(progress).cancel
    except NotOurs:
        return True
    except httpx.HTTPError:
        return False  # the API may be restarting, and the lease outlasts that
