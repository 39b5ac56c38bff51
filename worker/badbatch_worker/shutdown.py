"""Turns SIGINT and SIGTERM into one `WorkerShutdown`, raised in the main thread."""

import signal
import sys

from celery.exceptions import WorkerShutdown

RETRY_SECONDS = 0.05
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def raise_on_signals() -> None:
    sys.unraisablehook = _raise_again_soon
    for number in _SIGNALS:
        signal.signal(number, _shut_down)


def _shut_down(*_: object) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # a second signal must not interrupt the clean-up
    raise WorkerShutdown(0)


def _raise_again_soon(dropped: "sys.UnraisableHookArgs") -> None:
    """Repeats a shutdown that was raised inside a finalizer, where Python drops every exception."""
    if isinstance(dropped.exc_value, WorkerShutdown):
        signal.signal(signal.SIGALRM, _shut_down)
        signal.setitimer(signal.ITIMER_REAL, RETRY_SECONDS)
    else:
        sys.__unraisablehook__(dropped)
