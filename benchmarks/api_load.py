"""how 50 pollers fare while a job runs"""

import http.client
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.cases import Row, saved
from benchmarks.service import serving

POLLERS, POLLS, PAUSE_SECONDS = 50, 100, 0.05


def measure(folder: Path) -> Iterator[Row]:
    with serving(folder) as (client, _):
        poll, health = _polls(client, folder)
    yield {
        "Poll, p99": f"{poll * 1000:.0f} ms",
        "`/healthz`, p99": f"{health * 1000:.0f} ms",
        "Ratio": f"{poll / health:.1f}x",
    }


def _polls(client: httpx.Client, folder: Path) -> tuple[float, float]:
    """Each poller asks for the job and for `/healthz` in turn, so both meet the same load."""
    case = saved("class_label", folder, times=10)  # runs for longer than the polling does
    with case.bundle.open("rb") as bundle, case.code.open("rb") as code:
        route = client.post("/v1/jobs", files={"bundle": bundle, "code": code}).headers["Location"]
    while client.get(route).json()["status"] == "queued":
        time.sleep(0.1)

    def poller(_: int) -> list[tuple[float, float]]:
        # httpx would spend more time on a request than the server does.
        connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)

        def timed(path: str) -> float:
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            connection.request("GET", path, headers=client.headers)
            answer = connection.getresponse()
            assert (answer.status, bool(answer.read())) == (200, True)
            return time.perf_counter() - start

        return [(timed(route), timed("/healthz")) for _ in range(POLLS)]

    with ThreadPoolExecutor(POLLERS) as pool:
        pairs = [pair for each in pool.map(poller, range(POLLERS)) for pair in each]
    assert client.get(route).json()["status"] == "running", "the job ended before the polling"
    poll, health = (statistics.quantiles(times, n=100)[98] for times in zip(*pairs, strict=True))
    return poll, health
