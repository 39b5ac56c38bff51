"""`badbatch scan`: lists every sample that a training script would fail on."""

import argparse
import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.script_arguments import add_script_arguments, script_of
from badbatch.cli.urls import add_out_flag, local_out
from badbatch.contract.errors import BadInput, require_posix
from badbatch.output.results.files import SCAN_FILES, SCAN_JSON, SCAN_LOG, SCAN_PROGRESS
from badbatch.output.results.folder import claim, writing_to
from badbatch.processes.script import Script

if TYPE_CHECKING:
    from badbatch.live.scanning.ledger import Ledger
    from badbatch.live.scanning.team import Team

_SAMPLE = re.compile(r"(\d+)(?::(\w*:\w*))?")

_EXAMPLES = """\
examples:
  badbatch scan train.py --config base.yaml
  badbatch scan --quick torchrun --nproc-per-node 8 train.py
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
    add_out_flag(parser)
    add("--samples", metavar="I,J,...", help="load only these indices of each data set")
    add("--quick", action="store_true", help="run a real step only on what breaks a learned limit")
    add("--resume", action="store_true", help="go on where the same scan was stopped")
    add("--unprotected", action="store_true", help="do without the barrier that guards your files")
    add("--json", action="store_true", help="print only the result, as JSON")
    add_script_arguments(parser)


def _scan(arguments: argparse.Namespace) -> int:
    require_posix("`badbatch scan`")
    with local_out(arguments, "scan") as remote:
        if remote and arguments.resume:
            remote.fetch(SCAN_PROGRESS, Path(arguments.out))
        return _scan_into_folder(arguments, is_shared=not remote)


def _scan_into_folder(arguments: argparse.Namespace, is_shared: bool) -> int:
    from badbatch.live.scanning.locating import Located, locate
    from badbatch.live.scanning.result import result_of
    from badbatch.live.scanning.team import Ranks, Team
    from badbatch.output.terminal import table

    script = script_of(arguments, "scan")
    wanted = None if arguments.samples is None else _wanted(arguments.samples)
    is_protected = _has_barrier(arguments.unprotected)
    for number in (signal.SIGTERM, signal.SIGHUP):  # the script, in its own session, gets neither
        signal.signal(number, signal.default_int_handler)
    located = Located(script) if isinstance(script, Script) else locate(script, is_protected)
    ranks = Ranks.of(os.environ, located.settings) if wanted is None else Ranks()
    rank = None if len(ranks.own) == ranks.count else str(min(ranks.own))
    if rank is not None and not is_shared:
        raise BadInput(
            "bad_output",
            "Ranks that each run their own `badbatch scan` cannot merge their shares at a URL.",
            "Give `-o` a shared folder, or scan on one host: `badbatch scan torchrun ...`.",
        )
    with claim(Path(arguments.out), SCAN_FILES, kind="scan", rank=rank) as own:
        own.retire(SCAN_FILES if 0 in ranks.own else ())
        described = _described(located.script, arguments, ranks.count)
        team = Team(located, ranks, own.folder, described, is_protected)
        ledger = _run(team, wanted, arguments)
        if team.is_merged_elsewhere():
            return 0
        result = result_of(ledger, team.was_stopped)
        with writing_to(own.folder):
            result.save(own.folder)
            if not team.was_stopped and result.complete:
                team.forget_progress()
    rows = [
        *result.rows(),
        ("Files", f"{own.folder}/: {SCAN_JSON}, and the script's output in {SCAN_LOG}"),
    ]
    rows += [("Go on", "run the same command with --resume")] if team.was_stopped else []
    print(result.model_dump_json(indent=2) if arguments.json else table(rows))
    return result.exit_status


def _run(team: "Team", wanted: dict[int, str] | None, arguments: argparse.Namespace) -> "Ledger":
    from badbatch.live.scanning.ledger import Ledger
    from badbatch.live.scanning.progress import Progress
    from badbatch.output.progress import ProgressLine

    is_quick, progress = arguments.quick and wanted is None, Progress()
    ledgers = {x: Ledger(wanted, is_quick, (x, team.ranks.count)) for x in team.ranks.own}
    with ProgressLine.on_stderr(arguments.json or 0 not in ledgers) as line:
        resumed = team.resumed() if arguments.resume else {}
        if arguments.resume and not resumed:
            line.keep(f"{team.folder} holds no progress of this very scan, so it starts anew")

        def show(now: Sequence[Ledger]) -> None:
            if any(each.loops for each in now):
                line.say("scanning", *progress.of(now))
            else:
                line.say("starting")

        return team.run(ledgers | resumed, show)


def _described(script: Script, arguments: argparse.Namespace, ranks: int) -> str:
    """Tells a scan from any other. Its loops are known by their lines, so the script counts too."""
    file = Path(script.name)
    text = file.read_bytes() if file.is_file() and not script.is_module else b""
    return repr((script.words, text, arguments.quick, arguments.samples, ranks))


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
