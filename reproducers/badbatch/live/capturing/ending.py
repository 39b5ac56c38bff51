"""Decides what follows the script in a process of `badbatch run`. Most often that is nothing."""

import atexit
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

from badbatch.live import host_copies
from badbatch.live.capturing import ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.following import Follower
from badbatch.live.capturing.writing import Written, say
from badbatch.output.results import busy_ranks
from badbatch.output.results.receipt import Captured, Receipt
from badbatch.processes.patching import around
from badbatch.processes.script import print_traceback
from badbatch.processes.succession import Beginning

_LAST = -100  # among the finalizers of `multiprocessing`


class Ending:
    """Hands a bundle to the `successor`, a command that takes a `Receipt`."""

    def __init__(self, out: Path, successor: list[str], shares_summary: bool) -> None:
        """With `shares_summary`, only one of the ranks that fail together diagnoses."""
        self.follower = Follower(out, self._end_child, self._outlive_sigterm)
        self._out, self._successor, self._shares_summary = out, successor, shares_summary
        self._beginning, self._process = Beginning(), os.getpid()
        self.at_exit: Callable[[], None] = lambda: None
        atexit.register(lambda: self.is_ours and self.at_exit())  # after the script's own
        signal.raise_signal = around(self._before_signal)(signal.raise_signal)

    @property
    def is_ours(self) -> bool:
        """Whether this is the process that it was made in, and no fork of it."""
        return os.getpid() == self._process

    def arrange(self, status: int, written: Written | None, at_once: bool = False) -> None:
        """Has the successor replace this program, so that the script's GPU memory is free."""
        captured = self._captured(written)
        if not (captured or (status > 0 and ranks.rank() is not None)):
            return
        command = [*self._successor, Receipt(status, captured).as_argument()]
        kept = [captured.claim.lock.descriptor] if captured else []
        if at_once:
            self._beginning.succeed_now(command, kept)
        elif host_copies.device_is_dead():  # freeing its tensors may abort the process
            self.at_exit = functools.partial(self._beginning.succeed_now, command, kept)
        else:
            self._beginning.succeed_at_exit(command, kept)

    def diagnose_beside(self) -> None:
        """Runs the successor as a child, where this process's exit status is unknown."""
        if captured := self._captured(self.follower.written()):
            command = [*self._successor, Receipt(0, captured).as_argument()]
            subprocess.run(command, pass_fds=[captured.claim.lock.descriptor], check=False)
        elif ranks.rank() is not None:
            busy_ranks.wait_for_others(self._out)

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
        # The script may have narrowed the visible GPUs, and so counts them in its own way.
        names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
        visible = {name: os.environ[name] for name in names if name in os.environ}
        return Captured(written.path, written.device, claim, visible)

    def _end_child(self, error: BaseException | None) -> None:
        """A fork runs no exit handlers, and a parent ends its other children once one has gone."""
        self.at_exit, self._shares_summary = lambda: None, True
        if error is None:
            Finalize(None, self.diagnose_beside, exitpriority=_LAST)
        elif written := self.follower.written():
            if not isinstance(error, SystemExit):
                print_traceback(error)
            status = status_of(error) if isinstance(error, SystemExit) else 1
            Finalize(None, self.arrange, (status, written, True), exitpriority=_LAST)
        elif ranks.rank() is not None:
            busy_ranks.wait_for_others(self._out)

    def _outlive_sigterm(self) -> None:
        """A job that goes on after a bad step often ends by its scheduler's signal.

        Where that would kill it outright, the diagnosis comes first, and then dies of the signal.
        """

        def on_signal(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, on_signal)

    def _before_signal(self, send: Callable[[int], None], number: int) -> None:
        """A server that has shut down in good order ends by sending itself the signal again."""
        is_fatal = number == signal.SIGTERM and signal.getsignal(number) is signal.SIG_DFL
        if is_fatal and self.follower.is_here and (written := self.follower.written()):
            self.arrange(-number, written, at_once=True)
        send(number)


def status_of(leaving: SystemExit) -> int:
    return leaving.code % 256 if isinstance(leaving.code, int) else int(leaving.code is not None)
