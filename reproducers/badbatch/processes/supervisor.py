"""Starts the engine, the process that runs a user's code, and reads its events.

Nothing here imports torch or unpickles. Each event is JSON of limited size, with the key
`progress`, `log`, `report` or `error`.
"""

import contextlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from badbatch.contract.errors import BadbatchError, BadInput, printable
from badbatch.contract.request import Request
from badbatch.processes.child import Child, Start, how_it_ended, python_command, running
from badbatch.processes.shelter import for_replay

if TYPE_CHECKING:
    from badbatch.contract.report import Progress, Report

COMMAND = python_command("badbatch.engine.main")  # its one argument is a scratch folder
_OUR_LOGGER = re.compile(r"badbatch(\.\w+)*", re.ASCII)


class EngineKilled(BadbatchError):
    """Something outside the job killed the engine, so the same request may yet succeed."""


class EngineProcess:
    """A process that runs one request. It starts at once, and imports torch while it waits for it.

    It ends with its whole process tree when it is closed, or when this process dies.
    """

    def __init__(
        self, start: Callable[[str], Start] | None = None, folder: Path | None = None
    ) -> None:
        """`start` gets the scratch folder, which is made in `folder`. It must start a session."""
        self._scratch = tempfile.mkdtemp(prefix="badbatch-", dir=folder)
        plain = running([*COMMAND, self._scratch], cwd=folder, start_new_session=True)
        self._child = Child(start(self._scratch) if start else plain)

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._child.alive

    def run(
        self, request: Request, on_progress: Callable[["Progress"], None] = lambda _: None
    ) -> "Report":
        """Runs a request, and returns its report. The result files are left in `request.out`."""
        self._child.send({"request": request.to_json()})
        # Imported only now, so that pydantic loads while the engine imports torch.
        from badbatch.contract.report import Progress, Report

        while True:
            try:
                match self._child.receive():
                    case {"progress": fields}:
                        progress = Progress.model_validate(fields)
                    case {"log": [int(level), str(name), str(message)]} if request.verbose:
                        if _OUR_LOGGER.fullmatch(name):
                            logging.getLogger(name).log(level, "%s", printable(message))
                        continue
                    case {"report": fields}:
                        return Report.model_validate(fields)
                    case {"error": [str(code), str(message), str(remedy)], "bad_input": bad_input}:
                        raise (BadInput if bad_input else BadbatchError)(code, message, remedy)
                    case _:
                        break
            except (EOFError, ValueError):
                break
            on_progress(progress)
        raise self._died_error()

    def stop(self, grace: float = 1.0) -> None:
        """Asks `run` to return the best result so far. Safe from any thread or signal handler.

        That result is confirmed and its test is run only as far as `grace` seconds allow.
        """
        self._child.send({"stop": grace})

    def close(self) -> None:
        self._child.close()
        with contextlib.suppress(RecursionError):  # the user's code may nest folders without end
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _died_error(self) -> BadbatchError:
        """Kills an engine that has ended or sent a bad event, and says how it ended."""
        status, said = self._child.wait(1), self._child.output(1000).strip().splitlines()
        self._child.close()
        if status and how_it_ended(status) == "SIGKILL":
            message = "The process that loads the bundle was killed from outside, by SIGKILL."
            remedy = "If nobody killed it, the system ran out of memory. Free some, and try again."
            return EngineKilled("engine_died", message, remedy)
        how = "a message that cannot be read" if status is None else how_it_ended(status)
        return BadbatchError(
            "engine_died",
            f"The process that loads the bundle ended with {how}."
            + (f" Its last output was: {said[-1]}" if said else ""),
            "Check that the bundle opens with `torch.load`, and that there is memory for it.",
        )


@contextlib.contextmanager
def local_engine(out: Path) -> Iterator[EngineProcess]:
    """Starts an engine on the user's own machine. Their code can write only to `out` in it."""
    with contextlib.ExitStack() as stack:

        def start(scratch: str) -> Start:
            shelter = for_replay([*COMMAND, scratch], Path(scratch), os.environ, [out])
            return stack.enter_context(shelter)

        yield stack.enter_context(EngineProcess(start))
