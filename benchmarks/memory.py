"""peak memory of all processes (PSS), and what ten times the rows cost"""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.cases import AXES, Row, run, saved, seconds

MB = 1e6


def measure(folder: Path) -> Iterator[Row]:
    for name in AXES:
        case, large = saved(name, folder), saved(name, folder, times=10)
        plain, ours = peak(case.plain()), peak(case.shrink())
        # Sampling takes time of its own, so time is measured in runs without it.
        slower = seconds(lambda: run(large.shrink())) / seconds(lambda: run(case.shrink()))  # noqa: B023
        yield {
            "Case": name,
            "Plain run": f"{plain / MB:.0f} MB",
            "`badbatch shrink`": f"{ours / MB:.0f} MB",
            "10x rows: time": f"{slower:.1f}x",
            "10x rows: memory": f"{peak(large.shrink()) / ours:.1f}x",
        }


def peak(command: list[str]) -> int:
    highest = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as root:
        while root.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                highest = max(highest, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.02)
    assert root.returncode == 0
    return highest
