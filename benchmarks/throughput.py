"""jobs that are queued at once, on one worker that has preloaded transformers"""

from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.cases import Row, Saved, medians, run, saved, seconds
from benchmarks.service import post, serving, wait_for, wait_until_idle

COUNTS = {"position_table": 12, "translation_vocab": 12, "added_token": 1}


def measure(folder: Path) -> Iterator[Row]:
    with serving(folder, BADBATCH_PRELOAD="transformers") as (client, server):
        for name, count in COUNTS.items():
            case = saved(name, folder)
            wait_until_idle(server)
            yield _measure(case, count, client)


def _measure(case: Saved, count: int, client: httpx.Client) -> Row:
    def queue() -> None:
        for job_id in [post(client, case) for _ in range(count)]:
            wait_for(client, job_id)

    plain, ours = medians(
        lambda: seconds(lambda: run(case.plain())), lambda: seconds(queue), rounds=3
    )
    return {
        "Case": case.name,
        "Jobs": count,
        "Plain run": f"{plain:.2f} s",
        "Each job": f"{ours / count / plain:.2f}x",
    }
