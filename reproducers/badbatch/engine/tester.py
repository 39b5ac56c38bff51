"""Runs the pytest file as its user will: alone, in a process that never saw their code."""

import contextlib
import gc
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from badbatch.hooks.sites import is_users, stack
from badbatch.processes.calls import call_in_child
from badbatch.processes.channel import Channel

MAX_AHEAD = 100  # modules
MAX_OUTPUT = 16 << 20
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# Rewriting asserts only costs time here: the file words its own failures.
_ARGUMENTS = ("-v", "--tb=short", "--color=no", "--assert=plain", "-p", "no:cacheprovider")
_RESULT = re.compile(r"^\S+::(test_\w+) (PASSED|FAILED|SKIPPED|ERROR)", re.MULTILINE)


@dataclass(frozen=True)
class Results:
    statuses: dict[str, str]  # by test name
    output: str

    def last_words(self) -> str:
        said = self.output.partition("short test summary")[0].splitlines()
        return " ".join(line for line in said[-4:] if not line.startswith("="))[:500] or "no output"


@dataclass(frozen=True)
class _Import:
    module: str
    visible_gpu: str | None


@dataclass(frozen=True)
class _Test:
    folder: Path
    visible_gpu: str


class Tester:
    """A fork of the clean engine. It imports pytest while the search runs, and forks per run."""

    def __init__(self) -> None:
        self._child, self._ahead = call_in_child(_serve), 0

    @contextlib.contextmanager
    def importing_along(self) -> Iterator[None]:
        """Has the first run import the installed libraries that this block does, beside it."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: object) -> None:
        """Hears of each import, as a finder on `sys.meta_path` that finds nothing."""
        loading = (x.f_code.co_filename for x, _ in stack() if x.f_code.co_name == "<module>")
        # What a library imports in turn follows by itself.
        if all(is_users(x) or x == "<string>" for x in loading):
            self.import_ahead(name)

    def import_ahead(self, module: str) -> None:
        """Has the next run import a module now, if it is of an installed library."""
        if self._ahead < MAX_AHEAD:  # more would fill the pipe
            self._ahead += 1
            self._child.send(_Import(module, os.environ.get(_VISIBLE)))

    def start(self, folder: Path, visible_gpu: str) -> None:
        """Starts pytest in `folder`, with `visible_gpu` for CUDA_VISIBLE_DEVICES."""
        self._child.send(_Test(folder, visible_gpu))

    def results(self, meanwhile: Callable[[], None]) -> Results:
        output = self._child.receive(meanwhile=meanwhile)
        return Results(dict(_RESULT.findall(output)), output)


def _serve(engine: Channel) -> None:
    """Hands each run to a process of its own, and answers with what that has printed."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    importlib.import_module("pytest")
    gc.freeze()  # the engine forked with the collector off
    gc.enable()
    while True:
        # No fork before there is work: the engine ends right after the last run, and would kill it
        # as it starts. LLVM's OpenMP then leaves an empty file in /dev/shm, which aborts whatever
        # process gets that id next.
        request = engine.receive()
        with call_in_child(_run_once) as run:
            while isinstance(request, _Import):
                run.send(request)
                request = engine.receive()
            run.send(request)
            run.wait()
            engine.send(run.output(MAX_OUTPUT))


def _run_once(tester: Channel) -> None:
    """Imports the modules that it is told of, until it is told of a folder to test."""
    while True:
        request: _Import | _Test = tester.receive()
        os.environ.update({} if request.visible_gpu is None else {_VISIBLE: request.visible_gpu})
        if isinstance(request, _Test):
            break
        with contextlib.suppress(Exception, SystemExit):  # the test will say so, if it matters
            spec = importlib.util.find_spec(request.module.partition(".")[0])
            if spec and spec.origin and not is_users(spec.origin):
                importlib.import_module(request.module)
    os.chdir(request.folder)
    Path("pytest.ini").touch()  # or pytest would take its settings from a folder above
    sys.argv = ["pytest", *_ARGUMENTS]
    importlib.import_module("pytest").main([*_ARGUMENTS])
    sys.stdout.flush()
