"""Runs the pytest file as its user will: alone, in a process that never saw their code."""

import contextlib
import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from badbatch.hooks.sites import is_users, stack
from badbatch.search.search import Stopped

MAX_AHEAD = 100  # modules
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# Rewriting asserts only costs time here: the reproducer words its own failures.
_ARGUMENTS = ("-v", "--tb=short", "--color=no", "--assert=plain", "-p", "no:cacheprovider")
_RESULT = re.compile(r"^\S+::(test_\w+) (PASSED|FAILED|SKIPPED|ERROR)", re.MULTILINE)
_OUTPUT = "pytest.log"


@dataclass(frozen=True)
class Results:
    statuses: dict[str, str]  # by test name
    output: str

    def last_words(self) -> str:
        said = self.output.partition("short test summary")[0].splitlines()
        return " ".join(line for line in said[-4:] if not line.startswith("="))[:500] or "no output"


class Tester:
    """A fork of the clean engine. It imports pytest while the search runs, and forks per run."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
        self._connection, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs,)).start()  # type: ignore[attr-defined]
        theirs.close()
        self._ahead, self._folder = 0, Path()

    @contextlib.contextmanager
    def importing_along(self) -> Iterator[None]:
        """Has the first run import the installed libraries that this block does, beside it."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: object) -> None:
        loading = (x.f_code.co_filename for x, _ in stack() if x.f_code.co_name == "<module>")
        # What a library imports in turn follows by itself. More would fill the pipe.
        if self._ahead < MAX_AHEAD and all(is_users(x) or x == "<string>" for x in loading):
            self._ahead += 1
            self._connection.send((name, os.environ.get(_VISIBLE)))

    def start(self, folder: Path, visible_gpu: str) -> None:
        """`visible_gpu` is the CUDA_VISIBLE_DEVICES under which the tests run."""
        self._folder = folder
        self._connection.send((folder, visible_gpu))

    def results(self, stopped: Callable[[], bool]) -> Results:
        while not self._connection.poll(0.05):
            if stopped():
                raise Stopped
        self._connection.recv()
        log = self._folder / _OUTPUT
        output = log.read_text(errors="replace") if log.exists() else ""
        return Results(dict(_RESULT.findall(output)), output)


def _serve(connection: Connection) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    importlib.import_module("pytest")
    while True:
        if not hasattr(os, "fork"):
            _run_once(
                connection, lambda: subprocess.call([sys.executable, "-m", "pytest", *_ARGUMENTS])
            )
        elif pid := os.fork():
            os.waitpid(pid, 0)
        else:
            try:
                _run_once(connection, lambda: sys.modules["pytest"].main([*_ARGUMENTS]))
            finally:
                os._exit(0)
        connection.send(None)


def _run_once(connection: Connection, run_pytest: Callable[[], object]) -> None:
    """Imports the modules that it is told of, until it is told of a folder to test."""
    while True:
        wanted, visible = connection.recv()
        os.environ.update({} if visible is None else {_VISIBLE: visible})
        if isinstance(wanted, Path):
            break
        with contextlib.suppress(Exception, SystemExit):  # the test will say so, if it matters
            spec = importlib.util.find_spec(wanted.partition(".")[0])
            if spec and spec.origin and not is_users(spec.origin):
                importlib.import_module(wanted)
    os.chdir(wanted)
    Path("pytest.ini").touch()  # or pytest would take its settings from a folder above
    with open(_OUTPUT, "wb") as output:
        for standard in (1, 2):
            os.dup2(output.fileno(), standard)
    sys.argv = ["pytest", *_ARGUMENTS]
    run_pytest()
    sys.stdout.flush()
