"""200 jobs from 20 clients on two workers, while a worker, the API and Redis are each killed"""

import contextlib
import io
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import torch

from benchmarks.cases import BADBATCH, Row

JOBS, CLIENTS = 200, 20
PATIENCE_SECONDS = 1800


class Service:
    """Redis, the API and two workers, each a process that can be killed and started again."""

    def __init__(self, folder: Path) -> None:
        port, redis_port = _free_port(), _free_port()
        self.url, self.token = f"http://127.0.0.1:{port}", secrets.token_hex(16)
        self._folder = folder
        self._env = os.environ | {
            "BADBATCH_TOKEN": self.token,
            "BADBATCH_WORKER_TOKEN": secrets.token_hex(16),
            "BADBATCH_BROKER_URL": f"redis://127.0.0.1:{redis_port}/0",
        }
        worker = [BADBATCH, "worker", "--server", self.url, "--device", "cpu"]
        self._commands = {
            "Redis": ["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""],
            "API": [BADBATCH, "serve", "--port", port, "--data", "chaos-data", "--workers", "0"],
            "worker": worker,
            "other worker": worker,
        }
        self._processes = {name: self._start(name) for name in ("Redis", "API")}
        while not _is_listening(port):  # a worker that cannot reach its server at first gives up
            time.sleep(0.1)
        self._processes |= {name: self._start(name) for name in ("worker", "other worker")}

    def kill_and_restart(self, name: str) -> None:
        self._processes[name].kill()
        self._processes[name].wait()
        time.sleep(3)
        self._processes[name] = self._start(name)

    def close(self) -> None:
        for process in reversed(self._processes.values()):
            process.terminate()
            process.wait()

    def _start(self, name: str) -> subprocess.Popen[bytes]:
        with (self._folder / "chaos.log").open("a") as log:
            options = {"cwd": self._folder, "env": self._env, "stdout": log, "stderr": log}
            return subprocess.Popen(self._commands[name], **options)


def measure(folder: Path) -> Iterator[Row]:
    with contextlib.closing(Service(folder)) as service:
        headers = {"Authorization": f"Bearer {service.token}"}
        client = httpx.Client(base_url=service.url, headers=headers, timeout=90, trust_env=False)
        start = time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            runs = [pool.submit(_run_job, client, n, start + PATIENCE_SECONDS) for n in range(JOBS)]
            for quarter, name in enumerate(("worker", "API", "Redis"), 1):
                runs[quarter * JOBS // 4].result()
                service.kill_and_restart(name)
        first_seen = {job["id"]: job for job in (run.result() for run in runs)}
        page = client.get("/v1/jobs", params={"limit": JOBS}).json()
        stored = page["jobs"] + (client.get(page["next"]).json()["jobs"] if page["next"] else [])
        yield {
            "Jobs stored": len(stored),
            "Lost or wrong": sum(not _is_right(run.result(), n) for n, run in enumerate(runs)),
            "With two results": sum(_changed(client, job) for job in first_seen.values()),
            "Run again": sum(job["attempts"] > 1 for job in stored),
            "Time": f"{time.monotonic() - start:.0f} s",
        }


def _run_job(client: httpx.Client, number: int, deadline: float) -> dict[str, Any]:
    """Each job has a bad id of its own, so a result that went to another job would show."""
    bundle = io.BytesIO()
    torch.save({"model": torch.nn.Embedding(9, 2), "inputs": torch.tensor([1, 9 + number])}, bundle)

    def retried(send: Callable[[], httpx.Response]) -> dict[str, Any]:
        while True:
            try:
                return send().raise_for_status().json()
            except httpx.TransportError:
                assert time.monotonic() < deadline, "the API did not come back"
                time.sleep(0.5)

    upload = {"files": {"bundle": bundle.getvalue()}, "headers": {"Idempotency-Key": str(number)}}
    job = retried(lambda: client.post("/v1/jobs", **upload))
    route = f"/v1/jobs/{job['id']}"
    while job["status"] in ("queued", "running") and time.monotonic() < deadline:
        job = retried(lambda: client.get(route, params={"wait": 60}))
    return job


def _is_right(job: dict[str, Any], number: int) -> bool:
    return job["status"] == "done" and job["report"]["claim"]["limit"]["value"] == 9 + number


def _changed(client: httpx.Client, job: dict[str, Any]) -> bool:
    """Whether the job or its stored report differs from the first result that a client saw."""
    now = client.get(f"/v1/jobs/{job['id']}").json()
    filed = client.get(job["files"]["report.json"]).json() if job["files"] else None
    return (now["ended_at"], now["report"], filed) != (job["ended_at"], *[job["report"]] * 2)


def _is_listening(port: str) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", int(port))) == 0


def _free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])
