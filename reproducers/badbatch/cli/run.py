"""`badbatch run`: runs a training script, captures the step that fails, and shrinks it."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from badbatch import busy_ranks
from badbatch.cli.parser import Commands, add_command
from badbatch.cli.script_arguments import add_script_arguments, script_of
from badbatch.cli.shrink import add_option_flags, shrink_locally
from badbatch.cli.verbose import add_verbose_flag, logging_to_stderr
from badbatch.errors import BadbatchError
from badbatch.options import Options
from badbatch.request import DEFAULT_OUT
from badbatch.script import Script

_EXAMPLES = """\
examples:
  badbatch run train.py --epochs 3
  badbatch run -o crash -m project.train --config base.yaml
  torchrun --nproc-per-node 2 --no-python badbatch run train.py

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
    parser.usage = "badbatch run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
    parser.set_defaults(handler=_run)
    add = parser.add_argument
    add("-o", "--out", default=DEFAULT_OUT, metavar="DIR", help="default: %(default)s")
    add_option_flags(parser, ("device", "budget", "expect", "redact"))
    add("--server", metavar="URL", help="shrink on a service, with the token in BADBATCH_TOKEN")
    add("--no-shrink", action="store_true", help="only write the bundle")
    add_verbose_flag(parser)
    add_script_arguments(parser)


def _run(arguments: argparse.Namespace) -> int:
    script, out = script_of(arguments, "run"), Path(arguments.out)
    options = vars(Options.from_texts(vars(arguments)))  # a typing error must not wait for a crash
    with tempfile.TemporaryDirectory() as folder:
        receipt = Path(folder, "receipt.json")
        # The script runs in its own process, so that its GPU memory is free for the search.
        status = _wait(script.command("badbatch.capturing.run_script", out.absolute(), receipt))
        captured = json.loads(receipt.read_text()) if receipt.exists() else None
    if captured:
        with busy_ranks.busy(out, captured["rank"]):
            try:
                summary = _diagnose(arguments, script, captured, options)
                print(f"\n{summary}", flush=True)  # a progress bar may have left its line open
            except (BadbatchError, KeyboardInterrupt) as error:
                print(f"badbatch: {str(error) or 'Stopped.'}", file=sys.stderr)
                print(f"badbatch: The bundle is kept: {captured['bundle']}", file=sys.stderr)
    if status:
        busy_ranks.wait_for_others(out)
    return status if status >= 0 else 128 - status


def _diagnose(
    arguments: argparse.Namespace, script: Script, captured: dict[str, Any], options: dict[str, Any]
) -> str:
    """Shrinks the bundle, and returns the summary."""
    from badbatch.emit.terminal import ending, table
    from badbatch.scanning import regression

    bundle, out = Path(arguments.out, Path(captured["bundle"]).name), Path(arguments.out)
    if arguments.no_shrink:
        return table([("Next", f"badbatch shrink {shlex.quote(str(bundle))}")])
    if captured["rank"] is not None:
        out /= f"rank{captured['rank']}"
    if arguments.server:
        from badbatch.remote.client import Client

        report = Client(arguments.server).shrink(bundle, out=out, **options)
    else:
        os.environ.update(captured["env"])
        device = options["device"] if arguments.device else captured["device"]
        with logging_to_stderr(arguments.verbose):
            report = shrink_locally(bundle, out, **options | {"device": device})
    samples = [sample.index for sample in report.samples]
    return ending(report, out, regression.next_commands(script, samples, out))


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
