"""Saves and loads in forks, since loading takes over `__main__` and the import path."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from badbatch.bundle.load import load
from badbatch.bundle.step import source
from badbatch.bundle.user_code import install
from badbatch.contract.errors import BadInput
from badbatch.contract.request import Request


def in_fork(function):
    def answer():
        torch.set_num_threads(1)
        try:
            theirs.send((function(), None))
        except BadInput as error:
            theirs.send((None, error))
        except BaseException:
            theirs.send((None, AssertionError(traceback.format_exc())))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=answer)
    process.start()
    theirs.close()
    result, error = ours.recv()
    process.join()
    if error:
        raise error
    return result


def run_script(file, *arguments):
    def run():
        os.chdir(file.parent)
        sys.path.insert(0, str(file.parent))
        sys.argv = [file.name, *arguments]
        runpy.run_path(str(file), run_name="__main__")

    in_fork(run)


def replayed(file, *, sources=(), model=None, state=None, look=lambda step: None):
    """Loads in an empty folder, and runs one step. `seen` is what `look(step)` returns."""

    def replay():
        os.chdir(scratch)
        request = Request.of(file, out=scratch, code=sources, model=model, state=state)
        install.make_importable(request.code, Path(scratch))
        bundle, error, line = load(request), None, None
        try:
            source.execute(source.calling(bundle.step, "cpu"), bundle.step)
        except Exception as caught:
            frames = traceback.extract_tb(caught.__traceback__)
            last = [each for each in frames if "site-packages" not in each.filename][-1]
            error, line = type(caught).__name__, f"{Path(last.filename).name}:{last.lineno}"
        return SimpleNamespace(
            error=error,
            line=line,
            notes=bundle.notes,
            script=bundle.script,
            torch_version=bundle.torch_version,
            seen=look(bundle.step),
        )

    with tempfile.TemporaryDirectory() as scratch:
        return in_fork(replay)


def refusal(file, **request):
    with pytest.raises(BadInput) as caught:
        replayed(file, **request)
    assert len(str(caught.value).splitlines()) == 2
    return str(caught.value)


def line_with(words, text):
    return next(n for n, line in enumerate(text.splitlines(), 1) if words in line)
