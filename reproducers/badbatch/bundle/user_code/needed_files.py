"""Finds the files that a job's code opens, by loading and running it in another process.

The user's own process opened them long ago, along with the data set, which must not travel. And a
service must never choose which files it is sent. Nothing here imports torch.
"""

import ast
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from badbatch.bundle.user_code.data_files import OpenedFile, files_under
from badbatch.contract.request import Request
from badbatch.processes.child import Child, python_command
from badbatch.processes.shelter import for_replay

SECONDS = 60
_INSIDE = "BADBATCH_DRY_RUN"  # a module that saves a bundle as it is imported would start another


def names_a_file(sources: Iterable[str | bytes], folders: Iterable[Path]) -> bool:
    """Returns whether a text in the code ends as some file's name does. It spares most runs."""
    names = (text.rpartition("/")[2] for source in sources for text in _texts(source))
    ends = tuple({name for name in names if "." in name[:-1]})
    files = (file for folder in dict.fromkeys(folders) for file in files_under(folder))
    return bool(ends) and any(file.name.endswith(ends) for file in files)


def needed_files(request: Request, search_path: Sequence[Path] = ()) -> list[OpenedFile]:
    """Runs the request's step once on a CPU, where it can change no file and has no network.

    `search_path` is the `sys.path` of the process that has just saved the bundle, if one has.
    """
    if _INSIDE in os.environ:
        return []
    environment = os.environ | {_INSIDE: "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    found, deadline = [], time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory(prefix="badbatch-") as scratch:
        command = python_command(
            "badbatch.replay.dry_run", request.to_json(), scratch, *search_path
        )
        with (
            for_replay(command, Path(scratch), environment, gates_network=True) as start,
            Child(start) as child,
            contextlib.suppress(EOFError, TimeoutError),
        ):
            while True:
                found.append(OpenedFile(**json.loads(child.receive(deadline - time.monotonic()))))
    return found


def needed_files_of_saved(bundle: Path, search_path: Sequence[Path]) -> list[OpenedFile]:
    """As `needed_files`, from a process of its own. An exiting Python may start no thread."""
    if _INSIDE in os.environ:
        return []
    command = python_command(__name__, bundle, *search_path)
    # If that process fails, the user sees its traceback, and the bundle is still worth having.
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    return [] if done.returncode else [OpenedFile(**each) for each in json.loads(done.stdout)]


def main() -> None:
    """Takes BUNDLE, and the folders of the saving process's `sys.path`."""
    bundle, *search_path = map(Path, sys.argv[1:])
    print(json.dumps([*map(asdict, needed_files(Request.of(bundle), search_path))]))


def _texts(source: str | bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # the job says so, if it needs that file
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
