"""The process behind a `Preloader`. Its standard input is a socket, on which it answers:

null        with its warnings, and any reason why it must not be forked
a job       with the id of a new engine; three descriptors come with it
such an id  with that engine's exit status, or null while it runs
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from badbatch.engine import main as engine
from badbatch_worker.sandbox.confine import confine
from badbatch_worker.sandbox.policy import Policy
from badbatch_worker.sandbox.preloader import MESSAGE_BYTES

_OURS = ("torch", "badbatch.engine.pipeline", "badbatch.engine.tester", "pytest")
_ON_FIRST_USE = ("numpy.ma", "torch.utils.serialization")
# A package that loads its parts lazily, and the parts that each of its models needs.
_PARTS = {"transformers": ("modeling_utils", "generation.utils", "modeling_layers")}


def main() -> None:
    settings, worker = json.loads(sys.argv[1]), socket.socket(fileno=0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="badbatch-") as home:
        os.environ.update(HOME=home, TMPDIR=home, PYTORCH_NVML_BASED_CUDA_CHECK="1")
        warnings = [*_import_all(settings["modules"])]
        state = {"warnings": warnings, "unsafe": _why_unsafe(settings["gpu"])}
        while (received := socket.recv_fds(worker, MESSAGE_BYTES, 3))[0]:
            question, descriptors = json.loads(received[0]), received[1]
            if isinstance(question, dict):
                _fork(worker, question, descriptors)
            else:
                worker.send(json.dumps(state if question is None else _status(question)).encode())


def _import_all(modules: Sequence[str]) -> Iterator[str]:
    engine.prepare_interpreter()
    for name in _OURS:
        importlib.import_module(name)
    for name in _ON_FIRST_USE:
        with contextlib.suppress(ModuleNotFoundError):  # an older release has no such part
            importlib.import_module(name)
    sys.modules["badbatch.hooks.internals"].import_ahead()
    sys.modules["badbatch.contract.report"].Report.model_rebuild()
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            yield f"{name} cannot be preloaded: {type(error).__name__}: {error}"[:500]
        for part in _PARTS.get(name, ()):
            with contextlib.suppress(Exception):  # its releases differ
                importlib.import_module(f"{name}.{part}")
    gc.freeze()


def _why_unsafe(gpu: bool) -> str | None:
    """Returns what a fork would share with the next job, or could not do."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    if any(line.split()[1] in ("rw-s", "rwxs") for line in maps):
        return "a package has mapped shared memory, through which one job could reach another"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] if gpu else ""
    if not sys.modules["badbatch.hooks.internals"].may_fork(visible):
        return "a package has started CUDA or autograd's threads, which no fork can use"
    return None


def _status(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _fork(worker: socket.socket, job: dict[str, Any], descriptors: Sequence[int]) -> None:
    if not os.fork():
        try:
            os.setsid()
            worker.send(str(os.getpid()).encode())  # only now can the worker kill it by its group
            _become_engine(job, descriptors)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for each in descriptors:
        os.close(each)


def _become_engine(job: dict[str, Any], descriptors: Sequence[int]) -> NoReturn:
    for standard, each in enumerate(descriptors):
        os.dup2(each, standard)  # the first replaces the socket
    # A file that a package has left open would be shared by all jobs. Its number stays taken.
    nothing = os.open(os.devnull, os.O_RDWR)
    for each in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, nothing}:
        os.dup2(nothing, each, inheritable=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(job["env"])
    os.chdir(job["home"])
    tempfile.tempdir, sys.orig_argv = None, [*sys.orig_argv, job["scratch"]]
    confine(Policy(**job["policy"]))
    engine.main()
