"""`badbatch explain`: prints what an error log means."""

import argparse
import sys

from badbatch.cli.parser import Commands, add_command
from badbatch.errors import BadInput

_EXAMPLES = """\
examples:
  badbatch explain error.log
  python train.py 2>&1 | badbatch explain -
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "explain",
        help="say what an error log means, and what to do next",
        description="Say which operators can raise a log's error, and which lines are bystanders.",
        examples=_EXAMPLES,
    )
    parser.set_defaults(handler=_explain)
    parser.add_argument("log", help="what the failed run printed; - for standard input")


def _explain(arguments: argparse.Namespace) -> int:
    from badbatch.log import read_log

    log = read_log(sys.stdin.buffer if arguments.log == "-" else arguments.log)

    from badbatch.diagnosis.logs import explain
    from badbatch.emit.terminal import table

    if not (rows := explain(log)):
        raise BadInput(
            "no_error",
            "The log shows no error.",
            "Asserts go to standard error, so keep that too: `python train.py > error.log 2>&1`.",
        )
    print(table(rows))
    return 0
