"""Reads the command and its arguments, which `run` and `scan` take in the same way."""

import argparse
import os
import shutil

from badbatch.contract.errors import BadInput
from badbatch.processes.script import Program, Script


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="a script or a program, and its arguments",
    )


def script_of(arguments: argparse.Namespace, verb: str) -> Script | Program:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    if not words:
        remedy = f"Try `badbatch {verb} train.py`."
        raise BadInput("no_script", f"There is nothing to {verb}.", remedy)
    if arguments.is_module or _is_script(words[0]):
        return Script(words[0], tuple(words[1:]), arguments.is_module)
    is_here = os.path.isfile(words[0]) and not shutil.which(words[0])
    if not (is_here or shutil.which(words[0])):
        raise BadInput(
            "missing_file",
            f"There is no script or program called {words[0]}.",
            "Give the path of a Python file, `-m MODULE`, or a command such as `torchrun`.",
        )
    return Program([os.path.abspath(words[0]), *words[1:]] if is_here else words)


def _is_script(name: str) -> bool:
    """A file is run by our own Python, unless it is a program that says otherwise."""
    if not os.path.isfile(name):
        return False
    if name.endswith(".py") or not os.access(name, os.X_OK):
        return True
    with open(name, "rb") as file:
        return not file.read(4).startswith((b"#!", b"\x7fELF"))
