"""500 jobs on two APIs, while APIs, workers, Redis, PostgreSQL and the bucket are killed"""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import torch

import badbatch
from benchmarks.cases import Row
from benchmarks.cluster import Cluster, running_cluster

JOBS, CLIENTS, JOBS_PER_KILL = 500, 20, 22
PATIENCE_SECONDS = 900
VICTIMS = ("worker 1", "API 1", "Redis", "worker 2", "SeaweedFS", "API 2", "PostgreSQL")


def measure(folder: Path) -> Iterator[Row]:
    with running_cluster(workers=2) as cluster, cluster.client() as client:
        kills = Counter[str]()
        with ThreadPoolExecutor(CLIENTS) as pool:
            runs = [pool.submit(_run_job, cluster, folder, number) for number in range(JOBS)]
            for victim, run in zip(itertools.cycle(VICTIMS), runs[10:-CLIENTS:JOBS_PER_KILL]):
                run.exception()
                _wait_for_a_running_job(client)
                cluster.kill(victim)
                kills[victim.split()[0]] += 1
        cluster.wait_until_up(workers=2)
        seen = dict(run.result() for run in runs if not run.exception())
        stored = [*_stored_jobs(client)]
        yield {
            "Kills": ", ".join(f"{name} {count}" for name, count in kills.items()),
            "Jobs stored": len(stored),
            "Lost or wrong": JOBS - len(seen),
            "With two results": sum(_differs(client, x, seen.get(x["id"])) for x in stored),
            "Run again": sum(job["attempts"] > 1 for job in stored),
        }
    for error, count in Counter(repr(x.exception()) for x in runs if x.exception()).items():
        print(f"{count} jobs went wrong: {error}")


def _run_job(cluster: Cluster, folder: Path, number: int) -> tuple[str, bytes]:
    """Returns a job's id and its report, as its user got them from `badbatch.Client`.

    Each job has a bad id of its own, so a result that went to another job would show. One in ten
    has 20 MB of weights, so that kills also fall into transfers.
    """
    own, width = folder / f"chaos-{number}", 2 if number % 10 else 5000
    own.mkdir()
    model, inputs = torch.nn.Embedding(1000, width), torch.tensor([1, 1000 + number])
    torch.save({"model": model, "inputs": inputs}, own / "bundle.pt")
    client = badbatch.Client(cluster.url, cluster.token, quiet=True)
    job = client.wait(client.submit(own / "bundle.pt").id, PATIENCE_SECONDS)
    report = client.download(job.id, own / "out")
    assert report.claim.limit.value == 1000 + number and report.test_verified, report
    return job.id, (own / "out/report.json").read_bytes()


def _wait_for_a_running_job(client: httpx.Client) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.HTTPError):  # the last victim may still be down
            page = client.get("/v1/jobs", params={"limit": CLIENTS}).raise_for_status().json()
            if any(job["status"] == "running" for job in page["jobs"]):
                return
        time.sleep(0.05)


def _stored_jobs(client: httpx.Client) -> Iterator[dict[str, Any]]:
    url = "/v1/jobs"
    while url:
        page = client.get(url).raise_for_status().json()
        yield from page["jobs"]
        url = page["next"]


def _differs(client: httpx.Client, job: dict[str, Any], first_seen: bytes | None) -> bool:
    """Whether the stored report is not the one that the job's client downloaded."""
    if first_seen is None:
        return False
    filed = client.get(job["files"]["report.json"])
    return (filed.content, filed.json()) != (first_seen, job["report"])
