"""A running `badbatch serve`, and a client for it."""

import contextlib
import os
import re
import secrets
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.cases import BADBATCH, Saved


@contextlib.contextmanager
def serving(
    folder: Path, *flags: str, **settings: str
) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    token, log = secrets.token_hex(16), folder / "serve.log"
    command = [BADBATCH, "serve", "--port", "0", "--data", str(folder / "data"), *flags]
    env = os.environ | {"BADBATCH_TOKEN": token, "BADBATCH_WORKER_TOKEN": secrets.token_hex(16)}
    env |= settings
    with (
        log.open("w") as output,
        psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT) as server,
    ):
        try:
            while not (address := re.search(r"http://[\d.:]+", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(
                base_url=address[0], headers=headers, timeout=600, trust_env=False
            ) as client:
                yield client, server
        finally:
            server.terminate()


def wait_until_idle(server: psutil.Process) -> None:
    """A worker is warm once it has imported torch and gone quiet."""

    def busy_seconds() -> float:
        total = 0.0
        for process in server.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    before = -1.0
    while abs((now := busy_seconds()) - before) > 0.05:
        before = now
        time.sleep(0.5)


def post(client: httpx.Client, case: Saved) -> str:
    with case.bundle.open("rb") as bundle, case.code.open("rb") as code:
        answer = client.post("/v1/jobs", files={"bundle": bundle, "code": code})
    return str(answer.raise_for_status().json()["id"])


def wait_for(client: httpx.Client, job_id: str) -> None:
    job = client.get(f"/v1/jobs/{job_id}", params={"wait": 590}).json()
    assert job["report"]["test_verified"], job


def post_and_wait(client: httpx.Client, case: Saved) -> None:
    wait_for(client, post(client, case))
