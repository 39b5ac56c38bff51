"""pretrained models and a long row: the whole command, and the time until the cause is shown"""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import LARGE, Row, Saved, medians, run, saved, seconds


def measure(folder: Path) -> Iterator[Row]:
    for name in LARGE:
        yield _measure(saved(name, folder))


def _measure(case: Saved) -> Row:
    report = json.loads(run(case.shrink()))
    plain, command, cause = medians(
        lambda: seconds(lambda: run(case.plain())),
        lambda: seconds(lambda: run(case.shrink())),
        lambda: _until_cause(case),
        rounds=3,
    )
    return {
        "Case": case.name,
        "Plain run": f"{plain:.2f} s",
        "`badbatch shrink`": f"{command / plain:.2f}x",
        "Until the cause": f"{cause / plain:.2f}x",
        "Runs of the model": report["trials"] + report["checks"],
    }


def _until_cause(case: Saved) -> float:
    command, start = case.shrink()[:-1], time.perf_counter()  # `--json` prints no progress
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        times = [time.perf_counter() for line in process.stderr if line.startswith(b"found: ")]
    return times[0] - start
