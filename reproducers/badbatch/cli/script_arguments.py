"""Reads the script and its arguments, which `run` and `scan` take in the same way."""

import argparse
import os

from badbatch.contract.errors import BadInput
from badbatch.processes.script import Script


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments")


def script_of(arguments: argparse.Namespace, verb: str) -> Script:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    if not words:
        remedy = f"Try `badbatch {verb} train.py`."
        raise BadInput("no_script", f"There is nothing to {verb}.", remedy)
    if not (arguments.is_module or os.path.isfile(words[0])):
        raise BadInput(
            "missing_file",
            f"There is no script at {words[0]}.",
            "Give the path of a Python file, without `python` before it, or `-m MODULE`.",
        )
    return Script(words[0], tuple(words[1:]), arguments.is_module)
