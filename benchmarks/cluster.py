"""A service with no single process to lose, as real processes that can be killed and come back."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.cases import BADBATCH

DOWN_SECONDS = 3.0
_BALANCER = """\
defaults
  mode http
  timeout connect 1s
  timeout client 700s
  timeout server 700s
  option redispatch
listen api
  bind 127.0.0.1:{port}
  option httpchk GET /healthz
  server one 127.0.0.1:{apis[0]} check inter 1s rise 1
  server two 127.0.0.1:{apis[1]} check inter 1s rise 1
"""


class Cluster:
    """Two APIs behind HAProxy, with PostgreSQL, Redis, SeaweedFS and workers."""

    def __init__(self, folder: Path, workers: int) -> None:
        port, redis, postgres, s3, *apis = (_free_port() for _ in range(6))
        self.url, self.token = f"http://127.0.0.1:{port}", secrets.token_hex(16)
        self._folder, self._over = folder, threading.Event()
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | {
            "BADBATCH_TOKEN": self.token,
            "BADBATCH_WORKER_TOKEN": secrets.token_hex(16),
            "BADBATCH_BROKER_URL": f"redis://127.0.0.1:{redis}/0",
            "BADBATCH_DATABASE_URL": f"postgresql://badbatch@127.0.0.1:{postgres}/postgres",
            "BADBATCH_STORAGE_URL": "s3://badbatch/jobs",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-too",
        }
        (folder / "haproxy.cfg").write_text(_BALANCER.format(port=port, apis=apis))
        serve = [BADBATCH, "serve", "--workers", "0", "--port"]
        work = [BADBATCH, "worker", "--server", self.url, "--device", "cpu"]
        self._commands = {
            "Redis": ["redis-server", "--bind", "127.0.0.1", "--port", redis, "--save", ""],
            "PostgreSQL": _postgres(folder / "postgres", postgres),
            "SeaweedFS": _seaweed(folder, s3),
            "HAProxy": ["haproxy", "-f", "haproxy.cfg"],
            **{f"API {number}": [*serve, each] for number, each in enumerate(apis, 1)},
            **{f"worker {number}": work for number in range(1, workers + 1)},
        }
        self.processes = {name: self._start(name) for name in self._commands}
        self._supervisor = threading.Thread(target=self._supervise)
        self._supervisor.start()

    def client(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self.token}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False)

    def wait_until_up(self, workers: int) -> None:
        deadline, said = time.monotonic() + 300, f'queue="cpu",sandboxed="true"}} {workers}'
        with self.client() as client:
            while time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if all(said in client.get("/metrics").text for _ in range(4)):
                        return
                time.sleep(0.5)
        raise TimeoutError((self._folder / "cluster.log").read_text()[-5000:])

    def kill(self, name: str) -> None:
        """PostgreSQL is many processes, which SIGQUIT ends at once, with no checkpoint."""
        self.processes[name].send_signal(signal.SIGQUIT if name == "PostgreSQL" else signal.SIGKILL)

    def close(self) -> None:
        self._over.set()
        self._supervisor.join()
        for name, process in reversed(self.processes.items()):
            if process.poll() is None:
                self.kill(name)
            process.wait()

    def _supervise(self) -> None:
        """Starts again whatever has ended, as an orchestrator would."""
        ended: dict[str, float] = {}
        while not self._over.wait(0.1):
            for name in [x for x, process in self.processes.items() if process.poll() is not None]:
                if time.monotonic() > ended.setdefault(name, time.monotonic()) + DOWN_SECONDS:
                    self.processes[name] = self._start(name)
                    del ended[name]

    def _start(self, name: str) -> psutil.Popen:
        user = _postgres_user() if name == "PostgreSQL" else None
        with (self._folder / "cluster.log").open("a") as log:
            how = {"cwd": self._folder, "env": self._env, "stdout": log, "stderr": log}
            return psutil.Popen(self._commands[name], user=user, **how)


@contextlib.contextmanager
def running_cluster(workers: int) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # PostgreSQL may run as another user
        with contextlib.closing(Cluster(Path(folder), workers)) as cluster:
            cluster.wait_until_up(workers)
            yield cluster


def _postgres(data: Path, port: str) -> list[str]:
    def program(name: str) -> str:
        return shutil.which(name) or str(max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")))

    data.mkdir(mode=0o700)
    if user := _postgres_user():
        shutil.chown(data, user)
    setup = [program("initdb"), "-D", str(data), "-U", "badbatch", "-A", "trust", "-E", "UTF8"]
    subprocess.run(setup, user=user, cwd=data, check=True, capture_output=True)
    return [program("postgres"), "-D", str(data), "-h", "127.0.0.1", "-p", port, "-k", ""]


def _postgres_user() -> str | None:
    return "nobody" if os.geteuid() == 0 else None  # it refuses to run as root


def _seaweed(folder: Path, port: str) -> list[str]:
    (folder / "s3").mkdir()
    ports = [f"{x}.port{y}" for x in ("master", "volume", "filer") for y in ("", ".grpc")]
    return [
        *("weed", "server", "-s3", "-dir=s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *(f"-s3.port={port}", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.raftHashicorp", "-master.volumeSizeLimitMB=1024", "-volume.max=200"),
        *(f"-{name}={_free_port()}" for name in (*ports, "s3.port.grpc")),
        *(f"-{name}.localSocket={name}.sock" for name in ("s3", "filer")),
    ]


def _free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])
