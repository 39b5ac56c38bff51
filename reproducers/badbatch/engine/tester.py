"""Runs the pytest file as its user will: alone, in a process that never saw their code."""

import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from badbatch.search.search import Stopped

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

    def start(self, folder: Path, visible_gpu: str) -> None:
        """`visible_gpu` is the CUDA_VISIBLE_DEVICES under which the tests run."""
        self._connection.send((folder, visible_gpu))

    def results(self, stopped: Callable[[], bool]) -> Results:
        while not self._connection.poll(0.05):
            if stopped():
                raise Stopped
        output = (self._connection.recv() / _OUTPUT).read_text(errors="replace")
        return Results(dict(_RESULT.findall(output)), output)


def _serve(connection: Connection) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    import pytest

    while True:
        folder, os.environ["CUDA_VISIBLE_DEVICES"] = connection.recv()
        os.chdir(folder)
        Path("pytest.ini").touch()  # or pytest would take its settings from a folder above
        with open(_OUTPUT, "wb") as output:
            if not hasattr(os, "fork"):
                command = [sys.executable, "-m", "pytest", *_ARGUMENTS]
                subprocess.run(command, stdout=output, stderr=output, check=False)
            elif pid := os.fork():
                os.waitpid(pid, 0)
            else:
                try:
                    for standard in (1, 2):
                        os.dup2(output.fileno(), standard)
                    sys.argv = ["pytest", *_ARGUMENTS]
                    pytest.main([*_ARGUMENTS])
                    sys.stdout.flush()
                finally:
                    os._exit(0)
        connection.send(folder)
