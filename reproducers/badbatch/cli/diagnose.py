"""The end of `badbatch run`: shrinks what a failed script has left, in that script's process."""

import argparse
import json
import os
import shlex
import signal
import sys
from dataclasses import replace
from pathlib import Path

from badbatch.cli.verbose import logging_to_stderr
from badbatch.client import local_job
from badbatch.contract.errors import BadbatchError
from badbatch.contract.options import Options
from badbatch.contract.request import Request
from badbatch.output.results import busy_ranks
from badbatch.output.results.files import REGRESSION_FILE
from badbatch.output.results.receipt import Captured, Receipt
from badbatch.processes.succession import end_with


def main() -> None:
    """Takes the arguments of `run` in JSON, and a `Receipt`. It ends as the script has."""
    arguments = argparse.Namespace(**json.loads(sys.argv[1]))
    receipt = Receipt.from_argument(sys.argv[2])
    os.chdir(arguments.folder)  # a shell script may have started the process elsewhere
    out = Path(arguments.out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if captured := receipt.captured:
        with captured.claim, busy_ranks.busy(out, captured.claim.rank):
            try:
                summary = _summary(arguments, _as_written(captured, out))
                print(f"\n{summary}", flush=True)  # a progress bar may have left its line open
            except (BadbatchError, KeyboardInterrupt) as error:
                print(f"badbatch: {str(error) or 'Stopped.'}", file=sys.stderr)
                print(f"badbatch: The bundle is kept: {captured.bundle}", file=sys.stderr)
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if receipt.status:
        busy_ranks.wait_for_others(out)
    sys.exit(end_with(receipt.status))


def _as_written(captured: Captured, out: Path) -> Captured:
    """Names the folder as the user did, for the summary to show."""
    folder = out / captured.claim.folder.relative_to(out.absolute())
    claim = replace(captured.claim, folder=folder)
    return replace(captured, bundle=folder / captured.bundle.name, claim=claim)


def _summary(arguments: argparse.Namespace, captured: Captured) -> str:
    from badbatch.live.scanning import regression
    from badbatch.output.terminal import ending, table

    if arguments.no_shrink:
        return table([("Next", f"badbatch shrink {shlex.quote(str(captured.bundle))}")])
    options, claim = vars(Options.from_texts(vars(arguments))), captured.claim
    test = claim.path(REGRESSION_FILE)
    if arguments.server:
        from badbatch.client.remote.client import Client

        report = Client(arguments.server).run(Request.of(captured.bundle, **options), claim)
    else:
        os.environ.update(captured.visible_gpus)
        options["device"] = options["device"] if arguments.device else captured.device
        with logging_to_stderr(arguments.verbose), local_job.prepared(claim) as run:
            report = run(Request.of(captured.bundle, **options))
    commands = regression.next_commands(arguments.words, report, captured.bundle, test)
    return ending(report, test.parent, commands)
