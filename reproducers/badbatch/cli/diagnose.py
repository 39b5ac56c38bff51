"""The end of `badbatch run`: shrinks what a failed script has left, in that script's process."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from badbatch.cli.verbose import logging_to_stderr
from badbatch.client import local_job
from badbatch.contract.errors import BadbatchError
from badbatch.contract.options import Options
from badbatch.contract.request import Request
from badbatch.output.results import busy_ranks, courier
from badbatch.output.results.files import REGRESSION_FILE, RESULT_FILES
from badbatch.output.results.folder import claim
from badbatch.output.results.receipt import Captured, Receipt
from badbatch.processes.succession import end_with


def main() -> None:
    """Takes the arguments of `run` in JSON, and a `Receipt`. It ends as the script has."""
    arguments = argparse.Namespace(**json.loads(sys.argv[1]))
    receipt = Receipt.from_argument(sys.argv[2])
    os.chdir(arguments.folder)  # a shell script may have started the process elsewhere
    out = Path(arguments.out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.update({} if arguments.server else receipt.visible_gpus)
    with busy_ranks.busy(out, receipt.rank if receipt.has_bundles else None):
        for captured in _claimed(receipt):
            with captured.claim:
                if not _diagnose(arguments, _as_written(captured, out)):
                    break
        if receipt.has_bundles:
            courier.wait(out)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if receipt.status:
        busy_ranks.wait_for_others(out)
    sys.exit(end_with(receipt.status))


def _claimed(receipt: Receipt) -> Iterator[Captured]:
    """Yields what has ended the script last, so that it stays on the screen."""
    for bundle, device in receipt.skipped:
        with contextlib.suppress(BadbatchError):  # its folder has gone
            yield Captured(bundle, device, claim(bundle.parent, RESULT_FILES, rank=receipt.rank))
    yield from filter(None, [receipt.captured])


def _diagnose(arguments: argparse.Namespace, captured: Captured) -> bool:
    """Returns whether to go on to the next."""
    try:
        print(f"\n{_summary(arguments, captured)}", flush=True)  # a progress bar may be open
    except (BadbatchError, KeyboardInterrupt) as error:
        print(f"badbatch: {str(error) or 'Stopped.'}", file=sys.stderr)
        print(f"badbatch: The bundle is kept: {captured.bundle}", file=sys.stderr)
        return isinstance(error, BadbatchError)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return True


def _as_written(captured: Captured, out: Path) -> Captured:
    """Names the folder as the user did, for the summary to show."""
    folder = out / captured.claim.folder.relative_to(out.absolute())
    renamed = replace(captured.claim, folder=folder)
    return replace(
        captured, bundle=out / captured.bundle.relative_to(out.absolute()), claim=renamed
    )


def _summary(arguments: argparse.Namespace, captured: Captured) -> str:
    from badbatch.live.scanning import regression
    from badbatch.output.terminal import ending, table

    if arguments.no_shrink:
        return table([("Next", f"badbatch shrink {shlex.quote(str(captured.bundle))}")])
    options, own = vars(Options.from_texts(vars(arguments))), captured.claim
    test = own.path(REGRESSION_FILE)
    if arguments.server:
        from badbatch.client.remote.client import Client

        report = Client(arguments.server).run(Request.of(captured.bundle, **options), own)
    else:
        options["device"] = options["device"] if arguments.device else captured.device
        with logging_to_stderr(arguments.verbose), local_job.prepared(own) as run:
            report = run(Request.of(captured.bundle, **options))
    commands = regression.next_commands(arguments.words, report, captured.bundle, test)
    return ending(report, test.parent, commands)
