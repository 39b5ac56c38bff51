"""the whole command and the warm service, against one plain run"""

import json
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.cases import AXES, Row, Saved, medians, run, saved, seconds
from benchmarks.service import post_and_wait, serving, wait_until_idle

ROUNDS = 5


def measure(folder: Path) -> Iterator[Row]:
    with serving(folder) as (client, server):
        for name in AXES:
            yield _measure(saved(name, folder), client, server)


def _measure(case: Saved, client: httpx.Client, server: psutil.Process) -> Row:
    def warm() -> float:
        took = seconds(lambda: post_and_wait(client, case))
        wait_until_idle(server)
        return took

    report = json.loads(run(case.shrink()))
    wait_until_idle(server)
    plain, command, service = medians(
        lambda: seconds(lambda: run(case.plain())),
        lambda: seconds(lambda: run(case.shrink())),
        warm,
        rounds=ROUNDS,
    )
    return {
        "Case": case.name,
        "Plain run": f"{plain:.2f} s",
        "`badbatch shrink`": f"{command / plain:.2f}x",
        "Warm service": f"{service / plain:.2f}x",
        "Trials": report["trials"],
        "Checks": report["checks"],
        "Restarts": report["restarts"],
    }
