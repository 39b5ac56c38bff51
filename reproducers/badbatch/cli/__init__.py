"""The `badbatch` command. Each module adds its own commands, and imports what they need late."""

import argparse
import sys
from collections.abc import Sequence

from badbatch import __version__
from badbatch.cli import explain, run, service, shrink, token
from badbatch.errors import BadbatchError, BadInput


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="badbatch",
        description="Find the smallest input behind a PyTorch CUDA error, and the value at fault.",
    )
    parser.add_argument("--version", action="version", version=f"badbatch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, shrink, explain, service, token):
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.handler(arguments))
    except BadbatchError as error:
        print(f"badbatch: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130
