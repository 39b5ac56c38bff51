"""`badbatch run`: runs a training script, captures the step that fails, and shrinks it."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.shrink import shrink_locally
from badbatch.cli.verbose import add_verbose_flag, logging_to_stderr
from badbatch.errors import BadInput
from badbatch.request import DEFAULT_OUT

_EXAMPLES = """\
examples:
  badbatch run train.py --epochs 3
  badbatch run -o crash -m project.train --config base.yaml
  torchrun --nproc-per-node 2 --no-python badbatch run train.py

exit status: the script's own, or 2 if it cannot be found
"""

# `-c` puts the working folder on the path, where it must not shadow our imports.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path);"
    "from badbatch.capturing.run_script import main; main()"
)


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        help="run a training script, and shrink the batch that it fails on",
        description="Run a script under the guard. If a step fails, save it and shrink it.",
        examples=_EXAMPLES,
    )
    parser.usage = "badbatch run [-o DIR] [-v] (SCRIPT | -m MODULE) [ARGS...]"
    parser.set_defaults(handler=_run)
    add = parser.add_argument
    add("-o", "--out", default=DEFAULT_OUT, metavar="DIR", help="default: %(default)s")
    add_verbose_flag(parser)
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments")


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise BadInput("no_script", "There is nothing to run.", "Try `badbatch run train.py`.")
    if not (arguments.is_module or os.path.isfile(command[0])):
        raise BadInput(
            "missing_file",
            f"There is no script at {command[0]}.",
            "Give the path of a Python file, without `python` before it, or `-m MODULE`.",
        )
    out, kind = Path(arguments.out), "module" if arguments.is_module else "script"
    with tempfile.TemporaryDirectory() as folder:
        capture_info = Path(folder, "capture_info.json")
        # The script runs in its own process, so that its GPU memory is free for the search.
        status = _wait(
            [sys.executable, "-c", _START, str(out.absolute()), str(capture_info), kind, *command]
        )
        captured = json.loads(capture_info.read_text()) if capture_info.exists() else None
    if captured:
        bundle = Path(captured["bundle"])
        out /= bundle.stem.partition("-")[2]  # each rank's results have a folder of their own
        os.environ.update(captured["env"])
        with logging_to_stderr(arguments.verbose):
            print(shrink_locally(bundle, out, device=captured["device"]))
    return status if status >= 0 else 128 - status


def _wait(command: list[str]) -> int:
    """Runs the script, and returns its exit status.

    A scheduler's signals reach only this process, so they are forwarded. Ctrl-C is ignored here,
    since the terminal sends it to the script too.
    """
    with subprocess.Popen(command, close_fds=False) as script:
        names = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
        before = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            before[number] = signal.signal(number, lambda sent, _: script.send_signal(sent))
        try:
            return script.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
