"""`badbatch scan`: lists every sample that a training script would fail on."""

import argparse
import re
import signal
from pathlib import Path

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.script_arguments import add_script_arguments, script_of
from badbatch.contract.errors import BadInput, require_posix
from badbatch.contract.request import DEFAULT_OUT
from badbatch.output.results.files import SCAN_FILES, SCAN_JSON, SCAN_LOG
from badbatch.output.results.folder import claim, writing_to
from badbatch.processes.script import Script

_SAMPLE = re.compile(r"(\d+)(?::(\w*:\w*))?")

_EXAMPLES = """\
examples:
  badbatch scan train.py --config base.yaml
  badbatch scan --samples 201,3077 train.py

Ctrl-C ends the scan, and keeps what it has found.
exit status: 0 if all the data was checked and passed, 1 if it found a fault,
2 on bad input, or if it found none and left something unchecked
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "scan",
        help="list every bad sample in a training script's data",
        description="Take a script through its data once, without training or saving anything.",
        examples=_EXAMPLES,
    )
    parser.usage = "badbatch scan [OPTIONS] (SCRIPT | -m MODULE | PROGRAM) [ARGS...]"
    parser.set_defaults(handler=_scan)
    add = parser.add_argument
    add("-o", "--out", default=DEFAULT_OUT, metavar="DIR", help="default: %(default)s")
    add("--samples", metavar="I,J,...", help="load only these indices of each data set")
    add("--unprotected", action="store_true", help="do without the barrier that guards your files")
    add("--json", action="store_true", help="print only the result, as JSON")
    add_script_arguments(parser)


def _scan(arguments: argparse.Namespace) -> int:
    require_posix("`badbatch scan`")
    from badbatch.live.scanning.ledger import Ledger
    from badbatch.live.scanning.locating import Located, locate
    from badbatch.live.scanning.result import progress, result_of
    from badbatch.live.scanning.rounds import Rounds
    from badbatch.output.progress import ProgressLine
    from badbatch.output.terminal import table

    script = script_of(arguments, "scan")
    wanted = None if arguments.samples is None else _wanted(arguments.samples)
    is_protected = _has_barrier(arguments.unprotected)
    for number in (signal.SIGTERM, signal.SIGHUP):  # the script, in its own session, gets neither
        signal.signal(number, signal.default_int_handler)

    def show(ledger: Ledger) -> None:
        if ledger.loops:
            line.say("scanning", *progress(ledger))
        else:
            line.say("starting")

    with claim(Path(arguments.out), SCAN_FILES, kind="scan") as own:
        own.retire(SCAN_FILES)
        located = Located(script) if isinstance(script, Script) else locate(script, is_protected)
        rounds = Rounds(located, own.path(SCAN_LOG), show, is_protected)
        with ProgressLine.on_stderr(arguments.json) as line:
            result = result_of(rounds.scan(wanted), rounds.was_stopped)
        with writing_to(own.folder):
            result.save(own.folder)
    files = "Files", f"{own.folder}/: {SCAN_JSON}, and the script's output in {SCAN_LOG}"
    print(result.model_dump_json(indent=2) if arguments.json else table([*result.rows(), files]))
    return result.exit_status


def _has_barrier(is_waived: bool) -> bool:
    from badbatch.processes.barrier import why_unavailable

    if not is_waived and (why := why_unavailable()):
        raise BadInput(
            "no_barrier",
            f"A scan cannot keep the script from changing your files here, since {why}.",
            "Scan a copy of the project with `--unprotected`, or call `badbatch.scan` in Python.",
        )
    return not is_waived


def _wanted(text: str) -> dict[int, str]:
    """Reads indices. In a regression test each has a mark, as in "201:KEYS:CONTENT"."""
    words = [_SAMPLE.fullmatch(word) for word in text.replace(",", " ").split()]
    if not (words and all(words)):
        message = f"--samples takes indices of the data set, not {text!r}."
        raise BadInput("bad_option", message, "Write it as in `--samples 201,3077`.")
    return {int(word[1]): word[2] or "" for word in words if word}
