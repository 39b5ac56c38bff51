"""Supervises the trial process, which may raise, hang, die or be left unable to run."""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from badbatch.contract.errors import BadbatchError, FileChanged
from badbatch.contract.failure import Failure, Kind
from badbatch.cuda import error_texts
from badbatch.guards.table import RULES
from badbatch.hooks.sites import line_of
from badbatch.processes import guest
from badbatch.replay import log_records, own_errors
from badbatch.replay.outcome import Outcome, TracedFailure, Trial
from badbatch.replay.trial import LoadedStep
from badbatch.search.search import Stopped

NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"
POLL_SECONDS = 0.05
OUTPUT_TAIL = 64 << 10
_CUDA_ERROR = re.compile("CUDA error: .*")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


class CannotStart(BadbatchError):
    """The trial process could not start CUDA, or could not put the model on the device."""

    def __init__(self, reason: str) -> None:
        message = f"The model cannot be made ready to run: {reason}"
        super().__init__(
            "no_replay", message, "Check that it fits the device, or use `--device cpu`."
        )
        self.reason = reason


@dataclass
class ProcessRunner:
    """Keeps one process for as many trials as it stays sound, so CUDA starts only once."""

    load_step: Callable[[], LoadedStep]  # called in the child; picklable unless `fork`
    fork: bool
    threads: int
    output: Path  # the child's file descriptors 1 and 2, where kernels print their asserts
    restarts: int = 0
    _uncached: bool = False
    _child: tuple[BaseProcess, Connection] | None = None

    def __post_init__(self) -> None:
        self.on_early: Callable[[Outcome], None] = lambda _: None

    def run(self, trial: Trial, timeout: float, stopped: Callable[[], bool]) -> Outcome:
        if trial.uncached != self._uncached:  # torch reads the variable only once
            self.close()
            self._uncached = trial.uncached
        process, connection = self._child or self._start(stopped)
        self.output.write_bytes(b"")
        start = time.monotonic()
        with contextlib.suppress(OSError):  # a child that has died shows below
            connection.send_bytes(pickle.dumps(trial))
        while (outcome := self._next_outcome(process, start + timeout, timeout, stopped)).is_early:
            self.on_early(outcome)
        outcome = replace(self._with_assert(outcome), seconds=time.monotonic() - start)
        for level, name, message in outcome.log:
            logging.getLogger(name).log(level, "%s", message)
        if outcome.needs_restart:
            self.restart()
        return outcome

    def restart(self) -> None:
        """Ends a process that must not serve another trial, and counts that."""
        self.restarts += self._child is not None
        self.close()

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            process.kill()  # a dead CUDA context can hang or abort an orderly exit
            process.join()
            connection.close()

    def _start(self, stopped: Callable[[], bool]) -> tuple[BaseProcess, Connection]:
        context: Any = multiprocessing.get_context("fork" if self.fork else "spawn")
        ours, theirs = context.Pipe()
        arguments = (theirs, self.load_step, self.threads, self.output, self._uncached)
        process = context.Process(target=_serve, args=arguments)
        process.start()
        theirs.close()
        self._child = process, ours
        self._answers(float("inf"), stopped)
        if (ready := self._receive()) is not True:
            self.close()
            if stopped():  # it was ended at a limit
                raise Stopped
            if isinstance(ready, FileChanged):
                raise ready
            raise CannotStart(ready or "its process died")
        return process, ours

    def _next_outcome(
        self, process: BaseProcess, deadline: float, timeout: float, stopped: Callable[[], bool]
    ) -> Outcome:
        if not self._answers(deadline, stopped):
            return self._hung(timeout)
        outcome: Outcome = self._receive() or self._died(process)
        return outcome

    def _answers(self, deadline: float, stopped: Callable[[], bool]) -> bool:
        assert self._child
        process, connection = self._child
        # A worker process of the user's may hold the pipe open after the child has died.
        while not wait([connection], POLL_SECONDS) and process.is_alive():
            if stopped():
                self.close()
                raise Stopped
            if time.monotonic() > deadline:
                return False
        return True

    def _receive(self) -> Any:
        assert self._child
        connection = self._child[1]
        try:
            return pickle.loads(connection.recv_bytes()) if connection.poll() else None
        except (EOFError, OSError):
            return None

    def _died(self, process: BaseProcess) -> Outcome:
        process.join(5)
        status, said = process.exitcode or 0, self._said()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        # `faulthandler` lists the frames of the thread that died, the innermost first.
        line = line_of((file, int(at)) for file, at in _FRAME.findall(said.rpartition("Fatal")[2]))
        kind = error_texts.kind_of(_last_words(said)) or Kind.CRASH
        failure = Failure(kind, how, None, line, f"the process ended with {how}")
        if kind is Kind.ILLEGAL_MEMORY_ACCESS:  # with no cache, the next free aborts on the error
            error = _CUDA_ERROR.search(_last_words(said))
            failure = Failure(kind, None, None, line, error[0] if error else failure.message)
        return Outcome(raised=TracedFailure(failure, how), needs_restart=True)

    def _hung(self, timeout: float) -> Outcome:
        failure = Failure(Kind.HANG, message=f"the step did not end within {timeout:.3g} s")
        return Outcome(raised=TracedFailure(failure, "hang"), needs_restart=True)

    def _with_assert(self, outcome: Outcome) -> Outcome:
        """Adds the assert that a kernel printed, which is no part of the exception."""
        raised = outcome.raised
        if not (raised and (outcome.needs_restart or error_texts.kind_of(raised.failure.message))):
            return outcome
        if (condition := error_texts.failed_assert(self._said())) is None:
            return outcome
        failure = raised.failure
        # The condition tells two asserts on one line apart. Torch's own do not need it, and
        # word it by the size of the input. A signal keeps its name.
        is_torchs = any(condition in rule.cuda_texts for rule in RULES)
        failure = replace(
            failure,
            kind=Kind.DEVICE_ASSERT,
            op=failure.op if is_torchs or failure.op == raised.type else f"assert({condition})",
            message=f"{failure.message.strip()}\nAssertion `{condition}` failed",
        )
        return replace(outcome, raised=replace(raised, failure=failure), needs_restart=True)

    def _said(self) -> str:
        with self.output.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - OUTPUT_TAIL))
            return stream.read().decode(errors="replace")


def _last_words(output: str) -> str:
    """Returns what a process printed as it died, without the warnings that came before."""
    before_dump = output.rpartition("Fatal Python error")[0] or output
    _, terminated, error = before_dump.rpartition("terminate called")  # a C++ exception
    return error if terminated else before_dump.rstrip().rpartition("\n")[2]


def _serve(
    connection: Connection,
    load_step: Callable[[], LoadedStep],
    threads: int,
    output: Path,
    uncached: bool,
) -> None:
    os.environ.update({NO_CACHING: "1"} if uncached else {})
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    faulthandler.enable(descriptor, all_threads=False)
    os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")  # a traceback then names the guilty call
    sys.dont_write_bytecode = True  # a spawned process would litter the user's folders
    guest.settle_in()
    records: list[log_records.LogEntry] = []
    log_records.forward_to(records.append)
    try:
        loaded = load_step()
    except FileChanged as error:
        connection.send_bytes(pickle.dumps(error))
        return
    except Exception as error:
        connection.send_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
        return
    torch.set_num_threads(threads)
    loaded.tell_early = lambda outcome: connection.send_bytes(pickle.dumps(outcome))
    connection.send_bytes(pickle.dumps(True))
    with contextlib.suppress(EOFError):
        while True:
            outcome = _outcome_of(pickle.loads(connection.recv_bytes()), loaded)
            connection.send_bytes(pickle.dumps(replace(outcome, log=tuple(dict.fromkeys(records)))))
            records.clear()


def _outcome_of(trial: Trial, loaded: LoadedStep) -> Outcome:
    """Runs the trial. Left to end this process, an error of ours would pass for a crash."""
    try:
        return loaded.run(trial)
    except Exception as error:
        if error_texts.kind_of(str(error)):  # the device reports the step's error late
            raise
        return own_errors.outcome_of_own(error)
