"""Keeps this worker registered with the API, by checking in every few seconds."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import httpx

from badbatch.contract.errors import BadInput
from badbatch_api.protocol import WorkerInfo
from badbatch_api.settings import HEALTH_FILE, MonitoringSettings
from badbatch_worker import api_client
from badbatch_worker.kept_files import KeptFiles

log = logging.getLogger(__name__)


@contextlib.contextmanager
def registered(client: httpx.Client, info: WorkerInfo, kept: KeptFiles) -> Iterator[None]:
    """Checks in until the block ends, and then checks out.

    Raises if the API refuses this worker. If a later check-in is refused, the worker is stopped.
    """
    health_file, over = MonitoringSettings().health_file, threading.Event()
    refusals: list[BadInput] = []

    def keep_checking_in(pause: float) -> None:
        while not over.wait(pause):
            try:
                pause = _check_in(client, info, kept, health_file)
            except BadInput as refusal:
                # Staying would use up messages for jobs that this worker cannot claim.
                refusals.append(refusal)
                os.kill(os.getpid(), signal.SIGTERM)
                return

    pause = _check_in(client, info, kept, health_file)
    threading.Thread(target=keep_checking_in, args=[pause], name="check-in", daemon=True).start()
    try:
        yield
    finally:
        over.set()
        with contextlib.suppress(httpx.HTTPError):
            api_client.check_out(client, info)
    if refusals:
        raise refusals[0]


def _check_in(
    client: httpx.Client, info: WorkerInfo, kept: KeptFiles, health_file: Path | None
) -> float:
    """Checks in once. Returns the seconds until the next check-in."""
    try:
        reply = api_client.check_in(client, info, kept.job_ids())
    except httpx.HTTPError:
        return api_client.RETRY_SECONDS  # the API may be restarting
    kept.drop_those_of(reply.deleted)
    if health_file:
        try:
            health_file.touch()
        except OSError as error:
            log.warning("%s cannot be touched: %s", HEALTH_FILE, error)
    return reply.again_in
