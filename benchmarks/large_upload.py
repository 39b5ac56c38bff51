"""what a 4 GiB upload to a bucket costs the client and the APIs, and what sending it again does"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.cases import Row
from benchmarks.cluster import Cluster, running_cluster

MIB, SIZE = 1 << 20, 4 << 30
_WITH_CLIENT = "import badbatch, sys; badbatch.Client(*sys.argv[1:3]).submit(sys.argv[3])"


def measure(folder: Path) -> Iterator[Row]:
    large = folder / "large.pt"
    with running_cluster(workers=0) as cluster:
        client = [sys.executable, "-c", _WITH_CLIENT, cluster.url, cluster.token, str(large)]
        curl = ["curl", "-fsS", "--noproxy", "*", "-H", f"Authorization: Bearer {cluster.token}"]
        curl += ["-F", f"bundle=@{large}", f"{cluster.url}/v1/jobs"]
        _write_noise(large)
        yield _upload("curl", curl, cluster)
        _write_noise(large)
        yield _upload("`Client`", client, cluster)
        yield _upload("`Client`, the same file again", client, cluster)
    large.unlink()


def _write_noise(path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(SIZE // MIB))


def _upload(name: str, command: list[str], cluster: Cluster) -> Row:
    """Memory that is flat peaks as high in the first quarter of the upload as in all of it."""
    apis = [cluster.processes[each] for each in ("API 1", "API 2")]
    idle, start = [api.memory_info().rss for api in apis], time.monotonic()
    of_api, of_client = [], []
    with open(os.devnull, "wb") as nowhere:
        sender = psutil.Popen(command, stdout=nowhere, stderr=nowhere)
    while sender.poll() is None:
        of_api.append(max(api.memory_info().rss - x for api, x in zip(apis, idle, strict=True)))
        of_client.append(sender.memory_info().rss)
        time.sleep(0.01)
    assert sender.returncode == 0
    return {
        "Sent by": name,
        "Time": f"{time.monotonic() - start:.0f} s",
        "Added to an API, first quarter": f"{max(of_api[: len(of_api) // 4]) / 1e6:.0f} MB",
        "Added to an API, all": f"{max(of_api) / 1e6:.0f} MB",
        "The sender's peak": f"{max(of_client) / 1e6:.0f} MB",
    }
