"""Tells the API, every few seconds, that this worker is alive and what it can do."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import httpx

from badbatch.errors import BadInput
from badbatch_api.protocol import Presence
from badbatch_api.settings import HEALTH_FILE, MonitoringSettings
from badbatch_worker import api

log = logging.getLogger(__name__)


@contextlib.contextmanager
def attending(client: httpx.Client, presence: Presence) -> Iterator[None]:
    """Raises if the API turns this worker away. If it does so later, the worker is stopped."""
    health_file, over = MonitoringSettings().health_file, threading.Event()
    refusals: list[BadInput] = []

    def attend(pause: float) -> None:
        while not over.wait(pause):
            try:
                pause = _check_in(client, presence, health_file)
            except BadInput as refusal:
                # Staying would use up messages for jobs that this worker cannot claim.
                refusals.append(refusal)
                os.kill(os.getpid(), signal.SIGTERM)
                return

    first_pause = _check_in(client, presence, health_file)
    threading.Thread(target=attend, args=[first_pause], name="attendance", daemon=True).start()
    try:
        yield
    finally:
        over.set()
        with contextlib.suppress(httpx.HTTPError):
            api.check_out(client, presence)
    if refusals:
        raise refusals[0]


def _check_in(client: httpx.Client, presence: Presence, health_file: Path | None) -> float:
    """Returns the seconds until the next time."""
    try:
        welcome = api.check_in(client, presence)
    except httpx.HTTPError:
        return api.RETRY_SECONDS  # the API may be restarting
    if health_file:
        try:
            health_file.touch()
        except OSError as error:
            log.warning("%s cannot be touched: %s", HEALTH_FILE, error)
    return welcome.again_in
