"""Runs one job on this machine, from the claim of its folder to its published files."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from badbatch.contract.request import Request
from badbatch.output.results.folder import ResultFolder
from badbatch.processes.supervisor import local_engine

if TYPE_CHECKING:
    from badbatch.output.display import Report

INTERRUPT_GRACE_SECONDS = 30


@contextlib.contextmanager
def prepared(claim: ResultFolder, quiet: bool = False) -> Iterator[Callable[[Request], "Report"]]:
    """Starts the engine, which then imports torch, and yields the function that runs the job.

    That shows a progress line, and stops the search at the first Ctrl-C.
    """
    with claim.staging() as staged, local_engine(staged) as engine:
        # Imported only now, so that pydantic loads while the engine imports torch.
        from badbatch.contract import report as stored
        from badbatch.output import display
        from badbatch.output.progress import ProgressLine

        for model in (stored.Report, display.Report):
            model.model_rebuild()

        def run(request: Request) -> "Report":
            verbose = logging.getLogger("badbatch").isEnabledFor(logging.DEBUG)
            request = replace(request, out=str(staged.absolute()), verbose=verbose)
            stoppable = _on_first_interrupt(lambda: engine.stop(INTERRUPT_GRACE_SECONDS))
            with ProgressLine.on_stderr(quiet) as line, stoppable:
                report = engine.run(request, line.show)
            return display.shown(report, claim.publish(staged, Path(request.bundle)))

        yield run


@contextlib.contextmanager
def _on_first_interrupt(act: Callable[[], None]) -> Iterator[None]:
    """Calls `act` at the first Ctrl-C; a second one raises. Off the main thread, does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        act()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        # None stands for a handler that was not set from Python, and cannot be put back.
        signal.signal(signal.SIGINT, signal.default_int_handler if before is None else before)
