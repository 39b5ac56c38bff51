"""The `badbatch` command. Each module adds its own commands, and imports what they need late."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence

from badbatch import __version__
from badbatch.cli import doctor, explain, run, scan, service, shrink, token
from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.processes import bootstrap

_EXAMPLES = """\
examples:
  badbatch run train.py                       catch the failing batch, and shrink it
  badbatch scan train.py                      list every bad sample in the data
  badbatch shrink bundle.pt --code model.py   shrink a batch that you saved
  badbatch explain error.log                  start from a log alone
  badbatch doctor                             check that all this works on this machine
  badbatch serve                              do it in a browser, or over HTTP

`badbatch COMMAND --help` says more.
"""


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.pop(bootstrap.VARIABLE, None)  # `run` must not watch us if its job calls us
    atexit.register(gc.freeze)  # or Python would search all objects for garbage as it exits
    try:
        return _dispatch(_parser().parse_args(argv))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141  # as if by SIGPIPE
    finally:
        _flush()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="badbatch",
        description="Find the smallest input behind a PyTorch CUDA error, and the value at fault.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"badbatch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, scan, shrink, explain, doctor, service, token):
        module.add_commands(commands)
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    try:
        return int(arguments.handler(arguments))
    except BadbatchError as error:
        print(f"badbatch: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1


def _flush() -> None:
    """Discards what a closed pipe will not take, or Python would complain of it as it exits."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
