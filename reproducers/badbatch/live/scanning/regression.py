"""Writes `test_regression.py`, which scans the bad samples with the script as it then is."""

import os
import shlex
import zipfile
from collections.abc import Sequence
from pathlib import Path

from badbatch.bundle.record import Capture, record_in
from badbatch.contract.report import Report
from badbatch.secrets.patterns import secret_arguments

MAX_SAMPLES = 16

_TEST = '''\
"""Fails until the samples that crashed the run pass or are gone, wherever the fix lies.

It runs the script as it is now, on these samples. Nothing is trained or saved. Each is known by
digests of its keys and its content, so it may move. If one is not found, all the data is scanned.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLES = {samples!r}
OPTIONS = []  # of `badbatch scan`, such as "--unprotected"
# A later run moves this file to earlier/TIME, and the script stays where it is.
FOLDER = Path(re.sub(r"/earlier/[\\dT-]+", "", str(Path(__file__).parent)), {folder!r})
{secret}

def test_the_samples_that_crashed_the_run_pass():
    __tracebackhide__ = True
    script = [{script}]
    samples = ",".join(f"{{index}}:{{mark}}" for index, mark in SAMPLES.items())
    with tempfile.TemporaryDirectory() as out:
        options = ["--out", out, *(["--samples", samples] if samples else []), *OPTIONS]
        command = [sys.executable, "-m", "badbatch", "scan", *options, *script]
        done = subprocess.run(command, cwd=os.path.normpath(FOLDER), capture_output=True, text=True)
        if not Path(out, "scan.json").exists():
            raise AssertionError(done.stderr)
        scan = json.loads(Path(out, "scan.json").read_bytes())
        output = Path(out, "scan.log").read_text(encoding="utf-8", errors="replace")
    if not scan[{proof!r}] or scan["samples"] or scan["faults"]:
        print(output[-2000:])
        raise AssertionError("\\n" + done.stdout.rpartition("\\nFiles")[0])
'''

_SECRET = """

def secret(name):
    __tracebackhide__ = True
    if name not in os.environ:
        raise AssertionError(f"The script takes a secret. Set {name} in the environment.")
    return os.environ[name]
"""


def next_commands(
    words: Sequence[str], report: Report, bundle: Path, test: Path
) -> list[tuple[str, str]]:
    """Writes the test, and returns the last lines of `run`'s summary."""
    with zipfile.ZipFile(bundle) as archive:
        record = record_in(archive)
    capture = record.capture if record else Capture()
    known = [capture.culprit, *(capture.samples.rows if capture.samples else ())]
    marks = {each.index: each.mark for each in known if each and each.index is not None}
    samples = {x.index: marks[x.index] for x in report.samples[:MAX_SAMPLES] if x.index in marks}
    sources = [x.source for x in report.samples if x.index is None and x.source]
    # Nothing but the script's own steps can show that a list which it batches by itself is sound.
    is_of_table = not samples and any("table" in each for each in sources)
    if not (sources or (report.samples and (samples or capture.samples))):
        return []
    secrets = secret_arguments(words)
    in_python, in_shell = [*map(repr, words)], [*map(shlex.quote, words)]
    for at, (prefix, name) in secrets.items():
        in_python[at] = f"{prefix!r} + secret({name!r})" if prefix else f"secret({name!r})"
        in_shell[at] = f'{shlex.quote(prefix)}"${name}"' if prefix else f'"${name}"'
    # A value that reaches its rule as it was loaded, or a length, shows without a model.
    is_plain = report.claim and report.claim.source in ("values", "length") and not report.chain
    quick = "--quick " if is_plain and samples and report.claim and report.claim.limit else ""
    find_more = "Find more", f"badbatch scan {quick}{' '.join(in_shell)}"
    if not (samples or sources):
        return [find_more]
    text = _TEST.format(
        samples=samples,
        proof="ran_whole" if is_of_table else "complete",
        folder=Path(os.path.relpath(Path.cwd().resolve(), test.parent.resolve())).as_posix(),
        secret=_SECRET if secrets else "",
        script=", ".join(in_python),
    )
    test.write_text(text, encoding="utf-8")
    # A scan has the weights that the script starts with, and a computed value may need later ones.
    remark = "  # see it fail first" if report.chain else ""
    remark = remark or ("  # it runs the whole script" if is_of_table else "")
    return [find_more, ("Prove a fix", f"pytest {shlex.quote(str(test))}{remark}")]
