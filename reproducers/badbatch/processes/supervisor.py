"""Starts the engine, the process that runs a user's code, and reads its events.

Nothing here imports torch or unpickles. Each event is a line of JSON, of limited size, with the
key `progress`, `log`, `report` or `error`.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from badbatch.contract.errors import BadbatchError, BadInput, printable
from badbatch.contract.request import Request
from badbatch.processes.shelter import for_replay

if TYPE_CHECKING:
    from badbatch.contract.report import Progress, Report

COMMAND = (sys.executable, "-c", "from badbatch.engine.main import main; main()")
MAX_EVENT_BYTES = 16 << 20
_OUR_LOGGER = re.compile(r"badbatch(\.\w+)*", re.ASCII)
_SIGNALS = {each.value: each.name for each in signal.Signals}


class Process(Protocol):
    """The part of `subprocess.Popen` that is needed. It must lead a process group."""

    pid: int
    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...
    def kill(self) -> None: ...


class EngineKilled(BadbatchError):
    """Something outside the job killed the engine, so the same request may yet succeed."""


class EngineProcess:
    """A process that runs one request. It starts at once, and imports torch while it waits for it.

    It ends with its whole process tree when it is closed, or when this process dies.
    """

    def __init__(
        self,
        command: Sequence[str] = COMMAND,
        env: Mapping[str, str] | None = None,
        folder: Path | None = None,  # where it works and keeps its scratch files
        start: Callable[[str, IO[bytes]], Process] | None = None,
    ) -> None:
        """`start` takes the place of `command`. It gets the scratch folder and standard error."""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives until close()
        self._killed = False
        self._scratch = tempfile.mkdtemp(prefix="badbatch-", dir=folder)
        self._process: Process = (
            start(self._scratch, self._output)
            if start
            else subprocess.Popen(
                [*command, self._scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._output,
                cwd=folder,
                env=env,
                start_new_session=True,
            )
        )

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(
        self, request: Request, on_progress: Callable[["Progress"], None] = lambda _: None
    ) -> "Report":
        """Runs a request, and returns its report. The result files are left in `request.out`."""
        self._send(request.to_json())
        # Imported only now, so that pydantic loads while the engine imports torch.
        from badbatch.contract.report import Progress, Report

        assert self._process.stdout
        while line := self._process.stdout.readline(MAX_EVENT_BYTES):
            try:
                match _parse_event(line):
                    case {"progress": fields}:
                        progress = Progress.model_validate(fields)
                    case {"log": [int(level), str(name), str(message)]} if request.verbose:
                        if _OUR_LOGGER.fullmatch(name):
                            _emit_log_record(level, name, message)
                        continue
                    case {"report": fields}:
                        return Report.model_validate(fields)
                    case {"error": [str(code), str(message), str(remedy)], "bad_input": bad_input}:
                        raise (BadInput if bad_input else BadbatchError)(code, message, remedy)
                    case _:
                        break
            except (ValueError, RecursionError):
                break
            on_progress(progress)
        raise self._died_error()

    def stop(self, grace: float = 1.0) -> None:
        """Asks `run` to return the best result so far. Safe from any thread or signal handler.

        That result is confirmed and its test is run only as far as `grace` seconds allow.
        """
        self._send(f"stop {grace}")

    def close(self) -> None:
        self._kill()
        for stream in (self._process.stdin, self._process.stdout, self._output):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()
        with contextlib.suppress(RecursionError):  # the user's code may nest folders without end
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _send(self, line: str) -> None:
        assert self._process.stdin
        # If the engine is gone, `run` reports that when its output ends.
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()

    def _kill(self) -> int:
        # A group's id is not used again while it has members, so this reaches only our own.
        if not self._killed and hasattr(os, "killpg"):
            self._killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        return self._process.wait()

    def _died_error(self) -> BadbatchError:
        """Kills an engine that has ended or sent a bad event, and says how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        has_ended, status = not self.alive, self._kill()
        if has_ended and _SIGNALS.get(-status) == "SIGKILL":
            message = "The process that loads the bundle was killed from outside, by SIGKILL."
            remedy = "If nobody killed it, the system ran out of memory. Free some, and try again."
            return EngineKilled("engine_died", message, remedy)
        how = _SIGNALS.get(-status, f"exit status {status}")
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 1000))
        said = self._output.read().decode(errors="replace").strip().splitlines()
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

        def start(scratch: str, output: IO[bytes]) -> Process:
            pipes: dict[str, Any] = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": output,
            }
            shelter = for_replay([*COMMAND, scratch], Path(scratch), os.environ, [out], **pipes)
            return stack.enter_context(shelter)

        yield stack.enter_context(EngineProcess(start=start))


def _parse_event(line: bytes) -> Any:
    """Parses an event into storable JSON: NaN is refused, and a lone surrogate becomes `?`."""
    strict = json.dumps(json.loads(line), ensure_ascii=False, allow_nan=False)
    return json.loads(strict.encode(errors="replace"))


def _emit_log_record(level: int, logger_name: str, message: str) -> None:
    """Passes on a record of the engine's, which may quote the user's text."""
    logging.getLogger(logger_name).log(level, "%s", printable(message))
