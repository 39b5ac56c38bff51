"""Supervises the trial process, which may raise, hang, die or be left unable to run."""

import functools
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from badbatch.contract.errors import BadbatchError, FileChanged
from badbatch.contract.failure import Failure, Kind
from badbatch.cuda import error_texts
from badbatch.guards.table import RULES
from badbatch.hooks.sites import line_of
from badbatch.processes.calls import call_in_child
from badbatch.processes.child import Child, how_it_ended
from badbatch.replay.outcome import Outcome, TracedFailure
from badbatch.replay.requests import TrialRequest
from badbatch.replay.serving import serve
from badbatch.replay.trial import LoadedStep
from badbatch.search.search import Stopped, stop_if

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
    on_import: Callable[[str], None] = lambda _: None  # hears of a module that a step needs
    chores: list[Callable[[], object]] = field(default_factory=list)  # done while a trial runs
    restarts: int = 0
    _uncached: bool = False
    _child: Child | None = None

    def __post_init__(self) -> None:
        self.on_early: Callable[[Outcome], None] = lambda _: None

    def run(self, trial: TrialRequest, timeout: float, stopped: Callable[[], bool]) -> Outcome:
        if trial.conditions.uncached != self._uncached:  # torch reads the variable only once
            self.close()
            self._uncached = trial.conditions.uncached
        try:
            child = self._child or self._start(stopped)
            start = time.monotonic()
            outcome = self._outcome(child, trial, timeout, stopped)
        except Stopped:
            self.close()
            raise
        outcome = replace(_with_assert(outcome, child), seconds=time.monotonic() - start)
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
            self._child.close()
            self._child = None

    def _start(self, stopped: Callable[[], bool]) -> Child:
        serving = functools.partial(serve, self.load_step, self.threads, self._uncached)
        self._child = call_in_child(serving, self.fork)
        try:
            problem = self._child.receive(meanwhile=lambda: stop_if(stopped()))
        except EOFError:
            problem = "its process died"
        if problem is None:
            return self._child
        self.close()
        stop_if(stopped())  # it was ended at a limit
        raise problem if isinstance(problem, FileChanged) else CannotStart(problem)

    def _outcome(
        self, child: Child, trial: TrialRequest, timeout: float, stopped: Callable[[], bool]
    ) -> Outcome:
        deadline = time.monotonic() + timeout
        child.clear_output()
        child.send(trial)
        while True:
            while self.chores and not child.has_message:
                self.chores.pop(0)()
            try:
                outcome: Outcome | str = child.receive(
                    deadline - time.monotonic(), lambda: stop_if(stopped())
                )
            except EOFError:
                return _death_of(child)
            except TimeoutError:
                failure = Failure(Kind.HANG, message=f"the step did not end within {timeout:.3g} s")
                return Outcome(raised=TracedFailure(failure, "hang"), needs_restart=True)
            if isinstance(outcome, str):
                self.on_import(outcome)
            elif outcome.is_early:
                self.on_early(outcome)
            else:
                return outcome


def _death_of(child: Child) -> Outcome:
    how, said = how_it_ended(child.wait(5) or 0), child.output()
    # `faulthandler` lists the frames of the thread that died, the innermost first.
    line = line_of((file, int(at)) for file, at in _FRAME.findall(said.rpartition("Fatal")[2]))
    kind = error_texts.kind_of(_last_words(said)) or Kind.CRASH
    failure = Failure(kind, how, None, line, f"the process ended with {how}")
    if kind is Kind.ILLEGAL_MEMORY_ACCESS:  # with no cache, the next free aborts on the error
        error = _CUDA_ERROR.search(_last_words(said))
        failure = Failure(kind, None, None, line, error[0] if error else failure.message)
    return Outcome(raised=TracedFailure(failure, how), needs_restart=True)


def _with_assert(outcome: Outcome, child: Child) -> Outcome:
    """Adds the assert that a kernel printed, which is no part of the exception."""
    raised = outcome.raised
    if not (raised and (outcome.needs_restart or error_texts.kind_of(raised.failure.message))):
        return outcome
    if (condition := error_texts.failed_assert(child.output())) is None:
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


def _last_words(output: str) -> str:
    """Returns what a process printed as it died, without the warnings that came before."""
    before_dump = output.rpartition("Fatal Python error")[0] or output
    _, terminated, error = before_dump.rpartition("terminate called")  # a C++ exception
    return error if terminated else before_dump.rstrip().rpartition("\n")[2]
