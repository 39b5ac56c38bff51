"""The trial process: loads the step, and answers each request of `replay.process`."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from badbatch.contract.errors import FileChanged
from badbatch.cuda import error_texts
from badbatch.hooks.internals import LATE_IMPORT
from badbatch.processes import guest
from badbatch.processes.channel import Channel
from badbatch.processes.when_imported import ImportHooks
from badbatch.replay import log_records, own_errors
from badbatch.replay.outcome import Outcome
from badbatch.replay.requests import TrialRequest
from badbatch.replay.trial import LoadedStep

NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"


def serve(
    load_step: Callable[[], LoadedStep], threads: int, uncached: bool, engine: Channel
) -> None:
    """Answers the engine's requests until it hangs up.

    The first message that it sends is None, or else what kept it from loading the step.
    Each later one is an `Outcome`, or the name of a module that the step was slow to import.
    """
    os.environ.update({NO_CACHING: "1"} if uncached else {})
    os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")  # a traceback then names the guilty call
    faulthandler.enable(2, all_threads=False)
    sys.dont_write_bytecode = True  # a new interpreter would litter the user's folders
    guest.settle_in()
    records: list[log_records.LogEntry] = []
    log_records.forward_to(records.append)
    try:
        loaded = load_step()
    except Exception as error:
        is_ours = isinstance(error, FileChanged)
        return engine.send(error if is_ours else f"{type(error).__name__}: {error}")
    torch.set_num_threads(threads)
    loaded.tell_early = engine.send
    engine.send(None)
    if LATE_IMPORT not in sys.modules:
        ImportHooks().change(LATE_IMPORT, lambda _: engine.send(LATE_IMPORT))
    with contextlib.suppress(EOFError):
        while True:
            outcome = _outcome_of(engine.receive(), loaded)
            engine.send(replace(outcome, log=tuple(dict.fromkeys(records))))
            records.clear()


def _outcome_of(trial: TrialRequest, loaded: LoadedStep) -> Outcome:
    """Runs the trial. Left to end this process, an error of ours would pass for a crash."""
    try:
        return loaded.run(trial)
    except Exception as error:
        if error_texts.kind_of(str(error)):  # the device reports the step's error late
            raise
        return own_errors.outcome_of_own(error)
