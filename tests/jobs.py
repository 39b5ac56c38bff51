"""Runs real engines for the tests, and looks at what they leave behind."""

import importlib
import inspect
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from badbatch.contract.report import Report
from badbatch.contract.request import Options, Request
from badbatch.processes.supervisor import EngineProcess

BADBATCH = [sys.executable, "-c", "from badbatch.cli import main; raise SystemExit(main())"]


@dataclass
class Result:
    report: Report
    out: Path
    engine_pid: int

    @property
    def minimal(self):
        return torch.load(self.out / "minimal.pt", weights_only=False)

    @property
    def test_file(self):
        return (self.out / "test_reproducer.py").read_text()

    def kept(self, name):
        (axis,) = (axis for axis in self.report.axes if axis.name == name)
        return [index for span in axis.kept for index in range(*span)]


def request_for(bundle, folder, *, code=None, log=None, **options):
    """By default, the code is the file that defines the model's class."""
    torch.save(bundle, folder / "bundle.pt")
    if code is None:
        file = inspect.getfile(type(bundle["model"]))
        code = [] if "site-packages" in file else [file]
    if log is not None:
        (folder / "error.log").write_text(log)
    return Request(
        bundle=str(folder / "bundle.pt"),
        out=str(folder / "out"),
        code=tuple(map(str, code)),
        log=log and str(folder / "error.log"),
        options=Options(**options),
    )


def shrink(bundle, folder, **options):
    with EngineProcess() as engine:
        report = engine.run(request_for(bundle, folder, **options))
        return Result(report, folder / "out", engine.pid)


def shrink_case(name, folder, **options):
    case = importlib.import_module(name)
    return shrink(case.build(), folder, log=getattr(case, "LOG", None), **options)


def badbatch(*arguments, cwd, **options):
    command = [*BADBATCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300, **options)
    print(done.stderr, file=sys.__stderr__)  # pytest shows it if the test failed
    return done


def run_pytest(folder, *arguments):
    """In a new interpreter, as a user would."""
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "-rs", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=env, timeout=300)


def leave_an_earlier_result(out):
    out.mkdir(exist_ok=True)
    (out / "report.json").write_text('{"version": 1, "outcome": "shrunk", "cause": ""}')
    (out / "minimal.pt").write_text("from an earlier run")
