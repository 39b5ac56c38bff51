"""Decides what follows the script in a process of `badbatch run`. Most often that is nothing."""

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

from badbatch.contract.bad_steps import Handling
from badbatch.live import host_copies
from badbatch.live.capturing import ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.following import Follower
from badbatch.live.capturing.writing import Written, say
from badbatch.output.results import busy_ranks, courier
from badbatch.output.results.receipt import Captured, Job, Receipt
from badbatch.processes.patching import around, wrapped
from badbatch.processes.script import print_traceback
from badbatch.processes.succession import Beginning

_LAST = -100  # among the finalizers of `multiprocessing`
_FOR_GOOD = contextlib.ExitStack()


class Ending:
    """Hands the bundles to the job's successor."""

    def __init__(self, job: Job, shares_summary: bool) -> None:
        """With `shares_summary`, only one of the ranks that fail together diagnoses."""
        self._out, self._successor = Path(job.out), job.successor
        self._shares_summary = shares_summary
        handling = Handling(job.bad_steps, job.max_skips)
        self.follower = Follower(self._out, handling, self._end_child, self._outlive_sigterm)
        self._beginning, self._process = Beginning(), os.getpid()
        self.at_exit: Callable[[], None] = lambda: None
        atexit.register(lambda: self.is_ours and self.at_exit())  # after the script's own
        _FOR_GOOD.enter_context(wrapped(signal, "raise_signal", around(self._before_signal)))

    @property
    def is_ours(self) -> bool:
        """Whether this is the process that it was made in, and no fork of it."""
        return os.getpid() == self._process

    def arrange(self, status: int, at_once: bool = False) -> None:
        """Has the successor replace this program, so that the script's GPU memory is free."""
        receipt = self._receipt(status)
        if not (receipt.has_bundles or (status > 0 and ranks.rank() is not None)):
            return
        command, kept = [*self._successor, receipt.as_argument()], receipt.descriptors
        if at_once:
            self._beginning.succeed_now(command, kept)
        elif host_copies.device_is_dead():  # freeing its tensors may abort the process
            self.at_exit = functools.partial(self._beginning.succeed_now, command, kept)
        else:
            self._beginning.succeed_at_exit(command, kept)

    def diagnose_beside(self) -> None:
        """Runs the successor as a child, where this process's exit status is unknown."""
        if (receipt := self._receipt(0)).has_bundles:
            command = [*self._successor, receipt.as_argument()]
            subprocess.run(command, pass_fds=receipt.descriptors, check=False)
        elif ranks.rank() is not None:
            busy_ranks.wait_for_others(self._out)

    def _receipt(self, status: int) -> Receipt:
        skipped = [(each.path, each.device) for each in self.follower.skipped()]
        # The script may have narrowed the visible GPUs, and so counts them in its own way.
        names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
        visible = {name: os.environ[name] for name in names if name in os.environ}
        captured = self._captured(self.follower.written())
        # Once this process ends, its launcher may end the others, and the host may go.
        courier.wait(self._out, says_where=not (captured or skipped))
        return Receipt(status, captured, skipped, ranks.rank(), visible)

    def _has_bundles(self) -> bool:
        return bool(self.follower.written() or self.follower.skipped())

    def _captured(self, written: Written | None) -> Captured | None:
        if not (claim := destination(self._out).take_claim()):
            return None
        if written and claim.rank is not None:
            busy_ranks.announce(self._out, claim.rank)
            if self._shares_summary and not busy_ranks.is_chosen(self._out, claim.rank):
                say(f"another rank has failed too, and is diagnosed in place of {written.path}")
                written = None
        if not written:
            claim.release()
            return None
        return Captured(written.path, written.device, claim)

    def _end_child(self, error: BaseException | None) -> None:
        """Ends a child of `multiprocessing`, whose siblings are killed once it has gone."""
        # A fork runs no exit handlers, but it does run these finalizers.
        self.at_exit, self._shares_summary = lambda: None, True
        if error is None:
            Finalize(None, self.diagnose_beside, exitpriority=_LAST)
        elif self._has_bundles():
            if not isinstance(error, SystemExit):
                print_traceback(error)
            status = status_of(error) if isinstance(error, SystemExit) else 1
            Finalize(None, self.arrange, (status, True), exitpriority=_LAST)
        elif ranks.rank() is not None:
            busy_ranks.wait_for_others(self._out)

    def _outlive_sigterm(self) -> None:
        """Has a SIGTERM that would kill the process outright wait for the diagnosis.

        A job that goes on after a bad step often ends by its scheduler's signal.
        """

        def on_signal(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, on_signal)

    def _before_signal(self, send: Callable[[int], None], number: int) -> None:
        """Diagnoses first where the process sends itself SIGTERM, as a server does at its end."""
        is_fatal = number == signal.SIGTERM and signal.getsignal(number) is signal.SIG_DFL
        if is_fatal and self.follower.is_here and self._has_bundles():
            self.arrange(-number, at_once=True)
        send(number)


def status_of(leaving: SystemExit) -> int:
    return leaving.code % 256 if isinstance(leaving.code, int) else int(leaving.code is not None)
