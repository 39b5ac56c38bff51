"""Finds the Python script behind a command, such as a launcher's or a shell's, to scan it alone."""

import contextlib
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from badbatch.contract.errors import BadInput
from badbatch.processes import bootstrap, guest
from badbatch.processes.child import POLL_SECONDS, Child, Streams
from badbatch.processes.patching import wrapped
from badbatch.processes.script import Program, Script
from badbatch.processes.shelter import sheltered

_FOUND = "script.json"
_FOR_GOOD = contextlib.ExitStack()


@dataclass(frozen=True)
class Located:
    script: Script
    folder: str | None = None  # that it was started in
    settings: dict[str, str] = field(default_factory=dict)  # what it adds to the environment


def locate(program: Program, is_protected: bool) -> Located:
    """Runs the command behind the barrier, until a process makes a loader or an optimizer."""
    with tempfile.TemporaryDirectory(prefix="badbatch-", ignore_cleanup_errors=True) as scratch:
        found = Path(scratch, _FOUND)
        environment = {**os.environ, "BADBATCH_SCAN": "1"}
        environment |= bootstrap.settings(environment, __name__, str(found))
        shelter = sheltered(
            program.words,
            Path(scratch),
            environment,
            is_protected=is_protected,
            gates_network=False,
        )
        # It speaks on no channel, so all that it prints is its output.
        with (
            shelter as start,
            Child(lambda x: start(Streams(x.stdin, x.stderr, x.stderr))) as child,
        ):
            while child.alive and not found.exists():
                time.sleep(POLL_SECONDS)
            said = child.output(1000).strip()
        if not found.exists():
            message = f"`{program}` ended before it made a DataLoader or an optimizer. {said}"
            raise BadInput("no_script", message, "Give the training script itself.")
        words, folder, seen = json.loads(found.read_text())
    added = {k: x for k, x in seen.items() if os.environ.get(k) != x and scratch not in x}
    return Located(Script.from_words(words), folder, added)


def attach(found: str) -> None:
    """`processes.bootstrap` calls this in each process of the command, once it has torch."""
    from torch.optim import Optimizer
    from torch.utils.data import DataLoader

    guest.settle_in()
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    start = ["-m", spec.name.removesuffix(".__main__")] if spec else sys.argv[:1]
    described = json.dumps([[*start, *sys.argv[1:]], os.getcwd(), dict(os.environ)])

    def report(*_: object, **__: object) -> NoReturn:
        Path(own := f"{found}.{os.getpid()}").write_text(described)
        os.rename(own, found)
        os._exit(1)  # so that a launcher ends the other ranks, and a shell goes no further

    for owner, name in ((DataLoader, "__init__"), (Optimizer, "__init__")):
        _FOR_GOOD.enter_context(wrapped(owner, name, lambda _: report))
