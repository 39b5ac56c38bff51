"""Writes `test_regression.py`, which scans the bad samples with the script as it then is."""

import os
import shlex
import tempfile
from pathlib import Path

from badbatch.emit.terminal import ProgressLine
from badbatch.report import REGRESSION_FILE
from badbatch.scanning.result import result_of
from badbatch.scanning.rounds import scan_script
from badbatch.script import Script

MAX_SAMPLES = 16
CHECK_SECONDS = 120.0

_TEST = '''\
"""Fails until the samples that crashed the run pass, wherever the fix lies.

It runs the script as it is now, on these samples alone. Nothing is trained or saved.
"""

import json
import subprocess
import sys
from pathlib import Path

SAMPLES = {samples!r}
SCRIPT = {script!r}
FOLDER = Path(__file__).parent / {folder!r}


def test_the_samples_that_crashed_the_run_pass(tmp_path):
    __tracebackhide__ = True
    options = ["--out", str(tmp_path), "--samples", ",".join(map(str, SAMPLES))]
    command = [sys.executable, "-m", "badbatch", "scan", *options, *SCRIPT]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    file = tmp_path / "scan.json"
    scan = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {{}}
    if scan.get("samples") or not scan.get("complete"):
        raise AssertionError("\\n" + (done.stdout or done.stderr))
'''


def next_commands(script: Script, samples: list[int], out: Path) -> list[tuple[str, str]]:
    """Writes the test, and returns the last lines of `run`'s summary."""
    test = out / REGRESSION_FILE
    test.unlink(missing_ok=True)  # one of an earlier run is about other samples
    if not samples:
        return []
    samples = sorted(set(samples))[:MAX_SAMPLES]
    scan = "Find more", f"badbatch scan {script}"
    if (fails := _fails_now(script, samples)) is False:
        why = f"A scan of only these samples does not fail, so there is no {REGRESSION_FILE}."
        return [("Note", why), scan]
    folder = Path(os.path.relpath(Path.cwd().resolve(), out.resolve())).as_posix()
    text = _TEST.format(samples=samples, script=script.words, folder=folder)
    test.write_text(text, encoding="utf-8")
    remark = "" if fails else "  # not tried yet"
    return [scan, ("Prove a fix", f"pytest {shlex.quote(str(test))}{remark}")]


def _fails_now(script: Script, samples: list[int]) -> bool | None:
    """Returns None if there was no time to find out."""
    with tempfile.TemporaryDirectory() as folder, ProgressLine.on_stderr(quiet=False) as line:
        ledger, was_stopped = scan_script(
            script,
            frozenset(samples),
            Path(folder, "log"),
            lambda _: line.say(f"checking {REGRESSION_FILE}"),
            CHECK_SECONDS,
        )
    return bool(result_of(ledger, was_stopped).samples) or (None if was_stopped else False)
