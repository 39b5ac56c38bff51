"""`badbatch run`: runs a training script, captures the step that fails, and shrinks it."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.script_arguments import add_script_arguments, script_of
from badbatch.cli.shrink import add_option_flags
from badbatch.cli.urls import add_out_flag, local_out
from badbatch.cli.verbose import add_verbose_flag
from badbatch.contract.bad_steps import ACTIONS, Handling
from badbatch.contract.errors import printable
from badbatch.contract.options import Options
from badbatch.output.results.folder import retire_if_free
from badbatch.output.results.receipt import Job
from badbatch.processes import bootstrap
from badbatch.processes.child import python_command
from badbatch.processes.script import Program
from badbatch.processes.succession import become

ATTACHED = "badbatch.live.capturing.attached"
_EXAMPLES = """\
examples:
  badbatch run train.py --epochs 3
  badbatch run -o crash -m project.train --config base.yaml
  badbatch run torchrun --nproc-per-node 2 train.py
  badbatch run --bad-steps skip bash launch.sh

exit status: the script's own, or 2 if it cannot be found
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        help="run a training script, and shrink the batch that it fails on",
        description="Run a script under the guard. If a step fails, save it and shrink it.",
        examples=_EXAMPLES,
    )
    parser.usage = "badbatch run [OPTIONS] (SCRIPT | -m MODULE | PROGRAM) [ARGS...]"
    parser.set_defaults(handler=_run)
    add = parser.add_argument
    add_out_flag(parser)
    add(
        "--bad-steps",
        choices=ACTIONS,
        default=Handling.bad_steps,
        help="for a step that breaks a rule or is not finite: `stop` raises before the update, and "
        "`skip` goes on without it; default: %(default)s",
    )
    add(
        "--max-skips",
        type=int,
        default=Handling.max_skips,
        metavar="N",
        help="after which `skip` acts as `stop`; default: %(default)s",
    )
    help = "where to replay; default: where the step ran"
    add("--device", action="append", metavar="auto|cpu|cuda[:N]", help=help)
    add_option_flags(parser, ("budget", "expect", "redact"))
    add("--server", metavar="URL", help="shrink on a service, with the token in BADBATCH_TOKEN")
    add("--no-shrink", action="store_true", help="only write the bundle")
    add_verbose_flag(parser)
    add_script_arguments(parser)


def _run(arguments: argparse.Namespace) -> NoReturn:
    """Becomes the command. A process of it that fails becomes `cli.diagnose` in turn."""
    script = script_of(arguments, "run")
    Options.from_texts(vars(arguments))  # a typing error must not wait for a crash
    handling = Handling(arguments.bad_steps, arguments.max_skips)
    with local_out(arguments, "run") as remote:
        out = Path(arguments.out)
        earlier = remote.retire() if remote else retire_if_free(out)
    if earlier:
        print(printable(f"badbatch: the last run's results are now in {earlier}"), file=sys.stderr)
    where = {"words": script.words, "folder": os.getcwd()}
    given = vars(arguments) | {"handler": None, "command": None} | where
    successor = python_command("badbatch.cli.diagnose", json.dumps(given))
    job = Job(str(out.absolute()), successor, handling.bad_steps, handling.max_skips)
    if isinstance(script, Program):
        os.environ |= bootstrap.settings(os.environ, ATTACHED, *job)
        become(script.words)
    become(script.command("badbatch.live.capturing.run_script", json.dumps(job)))
