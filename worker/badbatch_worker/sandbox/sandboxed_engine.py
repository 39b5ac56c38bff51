"""Runs one job in a confined engine, with a folder of its own, a watchdog and a reaper."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from badbatch.contract.errors import BadbatchError
from badbatch.contract.report import Progress, Report
from badbatch.contract.request import Request
from badbatch.processes.child import Start, running
from badbatch.processes.supervisor import COMMAND, EngineProcess
from badbatch_worker.sandbox.folder import remove
from badbatch_worker.sandbox.limits import JobLimits
from badbatch_worker.sandbox.policy import Policy, environment
from badbatch_worker.sandbox.preloader import Preloader
from badbatch_worker.sandbox.reaper import reaper
from badbatch_worker.sandbox.watchdog import Watchdog


class SandboxedEngine:
    """An engine for one job. It is confined before it reads the request."""

    def __init__(self, device: str, preloader: Preloader | None = None) -> None:
        """Without `preloader`, it starts a new interpreter, which imports torch while it waits."""
        os.makedirs(tempfile.gettempdir(), exist_ok=True)  # a cleaner may have removed it
        self.limits = limits = JobLimits()
        self.folder = Path(tempfile.mkdtemp(prefix="badbatch-")).resolve()
        with contextlib.ExitStack() as stack:
            stack.callback(remove, self.folder)
            home = self.folder / "home"
            home.mkdir()
            policy = Policy(str(self.folder), device != "cpu", limits.job_disk, limits.job_readable)
            env = environment(home) | {"BADBATCH_UNPACKED_BYTES": str(limits.max_unpacked)}

            def start(scratch: str) -> Start:
                if preloader:
                    return preloader.forking(policy, env, home, scratch)
                command = [*policy.wrap(COMMAND), scratch]
                return running(command, cwd=home, env=env, start_new_session=True)

            self._process = stack.enter_context(EngineProcess(start, home))
            stack.enter_context(reaper(self.folder, self._process.pid))
            stack.callback(self._process.close)  # the engine is killed before its reaper is
            self._resources = stack.pop_all()

    def __enter__(self) -> "SandboxedEngine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._process.alive and self.folder.exists()

    def run(
        self, request: Request, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Report:
        """Runs a request within the job's limits. No process of the job outlasts this call."""
        watchdog = Watchdog(self._process.pid, self.folder, self.limits, self._process.stop)
        try:
            with watchdog:
                report = self._process.run(request, on_progress)
        except BadbatchError as error:
            if watchdog.exceeded:
                raise self.limits.error(watchdog.exceeded) from error
            raise
        if not watchdog.exceeded:
            return report
        limit_error = self.limits.error(watchdog.exceeded)
        note = f"{limit_error.message} {limit_error.remedy}"
        return report.model_copy(update={"notes": [note, *report.notes]})

    def stop(self) -> None:
        """Asks `run` to return the best result so far. Safe from any thread."""
        self._process.stop()

    def close(self) -> None:
        self._resources.close()
