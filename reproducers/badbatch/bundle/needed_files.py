"""Finds the files that a new bundle's code opens, by loading and running it in another process.

The process that saves it opened them long ago, along with the data set, which must not travel.
"""

import ast
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from badbatch.data_files import files_under
from badbatch.processes.shelter import for_replay
from badbatch.user_code.opened_files import OpenedFile
from badbatch.user_code.sources import Source

SECONDS = 60
MARK = "badbatch opened: "
_INSIDE = "BADBATCH_DRY_RUN"  # a module that saves a bundle as it is imported would start another


def needed_files(bundle: Path, sources: Sequence[Source]) -> list[OpenedFile]:
    folders = [Path(each or ".").absolute() for each in sys.path]
    roots = [root for root in folders if any((root / each.file).is_file() for each in sources)]
    if _INSIDE in os.environ or not _may_open_one(sources, dict.fromkeys([*roots, Path.cwd()])):
        return []
    program = "from badbatch.replay.dry_run import main; main()"
    command = [sys.executable, "-B", "-c", program, str(bundle), *map(str, roots)]
    env = os.environ | {
        _INSIDE: "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }
    with (
        tempfile.TemporaryDirectory(prefix="badbatch-") as scratch,
        tempfile.TemporaryFile() as out,
    ):
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with (
            for_replay(command, Path(scratch), env, stdout=out, **quiet) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            process.wait(SECONDS)
        out.seek(0)
        said = out.read()
    lines = said.decode(errors="replace").split("\n")[:-1]
    return [OpenedFile(**json.loads(x[len(MARK) :])) for x in lines if x.startswith(MARK)]


def _may_open_one(sources: Sequence[Source], roots: Iterable[Path]) -> bool:
    """Returns whether a text in the code ends as some file's name does. It spares most runs."""
    nodes = (node for each in sources for node in ast.walk(ast.parse(each.text)))
    texts = (x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    ends = tuple({end for text in texts if "." in (end := text.rpartition("/")[2])[:-1]})
    return bool(ends) and any(x.name.endswith(ends) for root in roots for x in files_under(root))
