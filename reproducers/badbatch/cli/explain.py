"""`badbatch explain`: prints what an error log means."""

import argparse
import json
import sys
from dataclasses import asdict

from badbatch.cli.parser import Commands, add_command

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
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")


def _explain(arguments: argparse.Namespace) -> int:
    from badbatch.cuda.explaining.explanation import explain
    from badbatch.cuda.log import read_log
    from badbatch.output.terminal import table

    found = explain(read_log(sys.stdin.buffer if arguments.log == "-" else arguments.log))
    print(json.dumps(asdict(found), indent=2) if arguments.json else table(found.rows()))
    return 0
