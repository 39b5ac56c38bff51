"""`badbatch scan`: lists every sample that a training script would fail on."""

import argparse
import signal
from pathlib import Path

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.script_arguments import add_script_arguments, script_of
from badbatch.errors import BadInput, require_posix
from badbatch.output_folder import writing_to
from badbatch.request import DEFAULT_OUT

SCAN_LOG = "scan.log"

_EXAMPLES = """\
examples:
  badbatch scan train.py --config base.yaml
  badbatch scan --samples 201,3077 train.py

Ctrl-C ends the scan, and keeps what it has found.
exit status: 0 if no sample is bad, 1 if some are, 2 on bad input or if it could not tell
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "scan",
        help="list every bad sample in a training script's data",
        description="Take a script through its data once, without training or saving anything.",
        examples=_EXAMPLES,
    )
    parser.usage = "badbatch scan [-o DIR] [--samples I,J] [--json] (SCRIPT | -m MODULE) [ARGS...]"
    parser.set_defaults(handler=_scan)
    add = parser.add_argument
    add("-o", "--out", default=DEFAULT_OUT, metavar="DIR", help="default: %(default)s")
    add("--samples", metavar="I,J,...", help="load only these indices of each data set")
    add("--json", action="store_true", help="print only the result, as JSON")
    add_script_arguments(parser)


def _scan(arguments: argparse.Namespace) -> int:
    require_posix("`badbatch scan`")
    from badbatch.emit.terminal import ProgressLine, table
    from badbatch.scanning.result import SCAN_JSON, progress, result_of
    from badbatch.scanning.rounds import scan_script

    script, out = script_of(arguments, "scan"), Path(arguments.out)
    wanted = None if arguments.samples is None else _indices(arguments.samples)
    with writing_to(out):
        (out / SCAN_LOG).touch()
    for number in (signal.SIGTERM, signal.SIGHUP):  # the script, in its own session, gets neither
        signal.signal(number, signal.default_int_handler)
    with ProgressLine.on_stderr(arguments.json) as line:
        ledger, was_stopped = scan_script(
            script,
            wanted,
            out / SCAN_LOG,
            lambda x: line.say("scanning", progress(x)) if x.sources else line.say("starting"),
        )
    result = result_of(ledger, was_stopped)
    if result.complete and not result.checked and wanted:
        result.notes.append("No loader of the script draws any of these samples.")
    result.save(out)
    files = "Files", f"{out}/: {SCAN_JSON}, and the script's output in {SCAN_LOG}"
    print(result.model_dump_json(indent=2) if arguments.json else table([*result.rows(), files]))
    return 1 if result.samples else 0 if result.complete and result.checked else 2


def _indices(text: str) -> frozenset[int]:
    words = text.replace(",", " ").split()
    if not (words and all(word.isdecimal() for word in words)):
        message = f"--samples takes indices of the data set, not {text!r}."
        raise BadInput("bad_option", message, "Write it as in `--samples 201,3077`.")
    return frozenset(map(int, words))
