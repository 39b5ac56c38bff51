"""The place where one job runs: a folder, a confined engine, and those who watch it."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from badbatch.errors import BadbatchError
from badbatch.report import Progress, Report
from badbatch.request import Request
from badbatch.supervisor import COMMAND, EngineProcess
from badbatch_worker.sandbox.folder import remove
from badbatch_worker.sandbox.limits import JobLimits
from badbatch_worker.sandbox.policy import Policy, environment
from badbatch_worker.sandbox.warden import warden
from badbatch_worker.sandbox.watchdog import Watchdog


class Cell:
    """Serves one job. Made ahead of time, it waits warm, and is confined from the start."""

    def __init__(self, device: str) -> None:
        self.limits = limits = JobLimits()
        self.folder = Path(tempfile.mkdtemp(prefix="badbatch-")).resolve()
        with contextlib.ExitStack() as stack:
            stack.callback(remove, self.folder)
            home = self.folder / "home"
            home.mkdir()
            policy = Policy(str(self.folder), device != "cpu", limits.job_disk, limits.job_readable)
            env = environment(home) | {"BADBATCH_UNPACKED_BYTES": str(limits.max_unpacked)}
            self._engine = stack.enter_context(EngineProcess(policy.wrap(COMMAND), env, home))
            stack.enter_context(warden(self._engine.pid, self.folder))
            stack.callback(self._engine.close)  # while the warden still stands behind us
            self._resources = stack.pop_all()

    def __enter__(self) -> "Cell":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._engine.alive

    def run(
        self, request: Request, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Report:
        """Like `Engine.run`, within the limits. No process of the job outlasts this call."""
        watchdog = Watchdog(self._engine.pid, self.folder, self.limits, self._engine.stop)
        try:
            with watchdog:
                report = self._engine.run(request, on_progress)
        except BadbatchError as error:
            if watchdog.breached:
                raise self.limits.error(watchdog.breached) from error
            raise
        if not watchdog.breached:
            return report
        breach = self.limits.error(watchdog.breached)
        note = f"{breach.message} {breach.remedy}"
        return report.model_copy(update={"notes": [note, *report.notes]})

    def stop(self) -> None:
        """Asks `run` to return the best result so far. Safe from any thread."""
        self._engine.stop()

    def close(self) -> None:
        self._resources.close()
