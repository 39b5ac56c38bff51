"""Starts the engine's process, reads the supervisor's request, and sends back events."""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from badbatch.contract.errors import BadbatchError, BadInput, stopped_error
from badbatch.contract.request import Request
from badbatch.engine.deadline import Deadline
from badbatch.processes import guest
from badbatch.processes.channel import Channel
from badbatch.replay.log_records import forward_to
from badbatch.search.search import Stopped
from badbatch.secrets.patterns import environment_secrets, masked, masked_fields

LEAST_LOAD_SECONDS = 120.0  # loading may take this long, however small the budget


class _Supervisor:
    """Listens in a thread for the one request, and for the word to stop."""

    def __init__(self) -> None:
        self._channel = Channel.to_parent()
        self.deadline = Deadline()
        self._request: list[Request] = []
        self.requested = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def request(self) -> Request:
        self.requested.wait()
        return self._request[0]

    def send(self, **event: Any) -> None:
        self._channel.send(event)

    def fail(self, error: BadbatchError) -> None:
        self.send(error=error.args, bad_input=isinstance(error, BadInput))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                match self._channel.receive():
                    case {"request": text}:
                        self._take(Request.from_json(text))
                    case {"stop": grace}:
                        self.deadline.stop(grace)
                        if not self.deadline.started:  # loading cannot be interrupted otherwise
                            self.fail(stopped_error())
        _end()  # the supervisor is gone

    def _take(self, request: Request) -> None:
        self._request.append(request)
        self.requested.set()
        limit = max(request.options.budget, LEAST_LOAD_SECONDS)
        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), self._load_overdue)
        timer.daemon = True
        timer.start()

    def _load_overdue(self) -> None:
        if not self.deadline.started:
            message = "Loading the bundle and its code did not end within the budget."
            remedy = "Check that importing the code does not start the training, or raise `budget`."
            self.fail(BadInput("load_timeout", message, remedy))


def prepare_interpreter() -> None:
    """Does what must come before torch is imported."""
    sys.path[:] = filter(None, sys.path)  # a user's `random.py` must not stand in for Python's
    sys.dont_write_bytecode = True
    del sys.argv[1:]  # a module of the user's may call `parse_args` as it is imported
    # Threads that spin after each small operator starve the processes that run beside them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Without huge pages, a run of the whole batch loses time to page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The search for pydantic's plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    guest.settle_in()
    gc.disable()  # importing torch makes millions of objects and no garbage


def main() -> NoReturn:
    supervisor = _Supervisor()
    prepare_interpreter()
    # Before torch, since pydantic looks through all loaded modules for the source of each class.
    importlib.import_module("badbatch.contract.report")
    import torch

    from badbatch.engine.tester import Tester
    from badbatch.hooks import internals

    if not supervisor.requested.is_set():  # a worker's engine has time to spare
        internals.import_ahead()
    # The engine ends by a signal, so only its scratch folder is sure to be removed.
    tempfile.tempdir = os.environ["TMPDIR"] = str(_scratch())
    tester = Tester()  # forks now, while this process holds no code of the user's
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a fork after a threaded operator would hang
    try:  # an error that left this function would wait for the tester for ever
        from badbatch.bundle.user_code import opened_files
        from badbatch.engine.pipeline import Resources, run_job

        gc.freeze()  # collections that skip all that is imported keep a fork's pages shared
        gc.enable()
        request = supervisor.request()
        if request.verbose:
            forward_to(
                lambda record: supervisor.send(log=masked_fields(record, environment_secrets()))
            )
        opened_files.watch()
        ready = Resources(_scratch(), supervisor.deadline, tester, threads)
        report = run_job(request, ready, lambda now: supervisor.send(progress=now.model_dump()))
        supervisor.send(report=report.model_dump())
    except BadbatchError as error:
        supervisor.fail(error)
    except Stopped:
        supervisor.fail(stopped_error())
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"badbatch itself failed at {Path(frame.filename).name}:{frame.lineno}: {error!r}"
        remedy = "Please report this. Set BADBATCH_DEBUG=1 to see the traceback."
        details = masked(traceback.format_exc()) if os.environ.get("BADBATCH_DEBUG") else remedy
        supervisor.fail(BadbatchError("internal", message, details))
    _end()


def _scratch() -> Path:
    return Path(sys.orig_argv[-1])  # `sys.argv` is the user's


def _end() -> NoReturn:
    """Ends this process and all below it. The supervisor made it the leader of their group."""
    shutil.rmtree(_scratch(), ignore_errors=True)
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
