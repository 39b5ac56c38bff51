"""Follows the steps of a job's process: in its first thread, in later ones, and in its forks."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import get_worker_info

from badbatch.contract.bad_steps import Handling
from badbatch.hooks import operators
from badbatch.live import monitor
from badbatch.live.capturing import ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.session import Session
from badbatch.live.capturing.writing import Written
from badbatch.live.monitor import Mode
from badbatch.processes.patching import around, wrapped
from badbatch.processes.script import error_behind


class Follower:
    """Gives a `Session` to each thread that calls a model."""

    def __init__(
        self,
        out: Path,
        handling: Handling,
        end_child: Callable[[BaseException | None], None],
        on_bad_step: Callable[[], None],
    ) -> None:
        """`end_child` is called in a child of `multiprocessing`, once its function has ended."""
        self.out, self._end_child = out, end_child
        self.first = Session(None, out, Mode.GUARD, handling)
        self.first.logbook.on_written = self._on_bad_step = on_bad_step
        self._thread = threading.local()
        self._process, self._sessions = os.getpid(), [self.first]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        destination(self.out).stays_claimed = True
        self._thread.session, Session.of_run = self.first, self.session_here
        with (
            self.first.active(),
            monitor.before_each_module(self._adopt),
            wrapped(threading.Thread, "start", around(self._start_thread)),
            wrapped(BaseProcess, "_bootstrap", around(self._start_child)),
        ):
            yield

    @property
    def is_here(self) -> bool:
        """Whether its sessions are of this process, and not of one that this was forked from."""
        return os.getpid() == self._process

    def written(self) -> Written | None:
        """Returns the bundle to diagnose: of the latest error, or else of the first bad step."""
        for session in self._sessions:
            session.settle()
        failed = [each.failed for each in self._sessions if each.failed]
        spoiled = [each.first_bad.written for each in self._sessions if each.first_bad.written]
        latest = max(failed or spoiled, key=_time_of, default=None)
        return latest if latest and latest.path.exists() else None

    def skipped(self) -> list[Written]:
        return [written for each in self._sessions for written in each.logbook.skipped()]

    def session_here(self) -> Session:
        """Returns this thread's session. One that is older than the follower gets the first."""
        blocks = getattr(self._thread, "blocks", None)
        if not hasattr(self._thread, "session") and blocks is not None:
            session = Session(None, self.out, Mode.GUARD, self.first.handling, beside=self.first)
            self._thread.session, session.logbook.on_written = session, self._on_bad_step
            blocks.enter_context(session.active())
            blocks.callback(self._forget_if_healthy, session)
            self._sessions.append(session)
        own: Session = getattr(self._thread, "session", self.first)
        return own

    def _forget_if_healthy(self, session: Session) -> None:
        session.settle()
        if not (session.failed or session.first_bad.written or session.logbook.skipped()):
            self._sessions.remove(session)

    def _adopt(self, module: nn.Module) -> None:
        # The threads of `DataParallel` and a loader's workers do a part of another's step.
        is_new = not (hasattr(self._thread, "session") or monitor.is_paused())
        if is_new and not (vars(module).get("_is_replica") or get_worker_info()):
            self.session_here()

    def _start_thread(self, start: Callable[[threading.Thread], None], thread: Any) -> None:
        thread.run = functools.partial(self._run_thread, thread, thread.run)
        start(thread)

    def _run_thread(self, thread: threading.Thread, run: Callable[[], None]) -> None:
        vars(thread).pop("run", None)  # it would keep the thread's arguments alive
        with operators.in_this_thread_too(), self._until_its_end():
            run()

    def _start_child(
        self, start: Callable[..., int], process: Any, *args: Any, **kwargs: Any
    ) -> int:
        process.run = functools.partial(self._run_child, process, process.run)  # perhaps its own
        return start(process, *args, **kwargs)

    def _run_child(self, process: BaseProcess, run: Callable[[], None]) -> None:
        if not self.is_here:  # a fork has the sessions and the claim of its parent
            self._process, self._sessions = os.getpid(), []
            vars(self._thread).clear()
            destination(self.out).forget_parent()
        ranks.count_as_rank(process)
        try:
            with self._until_its_end():
                run()
        except BaseException as error:
            self._end_child(error)
            raise
        self._end_child(None)

    @contextlib.contextmanager
    def _until_its_end(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._thread.blocks:
            try:
                yield
            except (Exception, SystemExit) as raised:
                error = error_behind(raised) if isinstance(raised, SystemExit) else raised
                if error and hasattr(self._thread, "session"):
                    self._thread.session.write_failure(error, self.out)
                raise


def _time_of(written: Written) -> float:
    return written.path.stat().st_mtime if written.path.exists() else 0
