"""Real processes for the service's tests, and the few moves that every test makes."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sysconfig
import time
from pathlib import Path

import httpx
import psutil
import pytest

from badbatch_api.protocol import LEASE_HEADER, ClaimReply, WorkerInfo

# pip puts a command beside the interpreter only in a virtual environment.
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
BADBATCH = shutil.which("badbatch", path=PATH) or "badbatch"
TOKEN, WORKER_TOKEN = "users-secret", "workers-secret"
TOKENS = {"BADBATCH_TOKEN": TOKEN, "BADBATCH_WORKER_TOKEN": WORKER_TOKEN}
WORKER = WorkerInfo(id="tests", device="cpu", confined=True)
PATIENCE = 120  # seconds; reached only by a test that is failing
BUNDLE = ("bundle", "bundle.pt", b"the API never looks inside")
FORM = "multipart/form-data; boundary=B"
OPENING = b'--B\r\nContent-Disposition: form-data; name="bundle"; filename="b.pt"\r\n\r\ndata'


def eventually(probe):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def need(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def compose_command():
    plugin = ["docker", "compose"]
    if (
        shutil.which("docker")
        and not subprocess.run([*plugin, "version"], capture_output=True).returncode
    ):
        return plugin
    return [need("docker-compose")]


def environment(**settings):
    theirs = {k: v for k, v in os.environ.items() if not k.startswith(("BADBATCH_", "AWS_"))}
    return theirs | settings


def run_demo(folder, **settings):
    need("curl")
    return subprocess.run(
        ["bash", Path(__file__).parents[2] / "examples/demo.sh"],
        cwd=folder,
        env=environment(PATH=PATH, **settings),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(running, processes))


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def refusal(answer):
    error = answer.json()["error"]
    assert error.keys() == {"code", "message", "remedy"} and all(error.values())
    return answer.status_code, error["code"]


class Redis:
    """A `redis-server` that keeps nothing across a restart."""

    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self._port}/0"
        self.start()

    def start(self):
        command = [need("redis-server"), "--bind", "127.0.0.1", "--port", str(self._port)]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.PIPE)
        assert any(b"Ready to accept" in line for line in self.process.stdout)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Command:
    """A `badbatch` command in the background, with its output in a file."""

    def __init__(self, folder, *words, **settings):
        self._log = folder / f"{words[0]}-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BADBATCH, *map(str, words)],
                cwd=folder,
                env=environment(**settings),
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.output)  # pytest shows it if the test failed
        assert "Traceback" not in self.output

    @property
    def output(self):
        return self._log.read_text()

    def expect(self, pattern):
        def said():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(said)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)


class Server(Command):
    """`badbatch serve`, with a client for its user and one for a worker."""

    def __init__(self, folder, *flags, **settings):
        super().__init__(folder, "serve", "--port", 0, *flags, **TOKENS | settings)
        self.data, self.settings = folder / "badbatch-data", settings
        self.url = self.expect(r"serving at (\S+),")[1]
        self.port = httpx.URL(self.url).port
        self.user, self.worker = self.client(TOKEN), self.client(WORKER_TOKEN)

    def client(self, token=None):
        headers = bearer(token) if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    def post(self, *parts, key="", **texts):
        """Parts are (name, file name, bytes)."""
        files = [(name, (filename, content)) for name, filename, content in parts]
        files += [(name, (None, text)) for name, text in texts.items()]
        return self.user.post(
            "/v1/jobs", files=files, headers={"Idempotency-Key": key} if key else {}
        )

    def begin(self, verb, path, token, size, body=b""):
        """Promises `size` bytes, and sends only `body`."""
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        head = f"{verb} {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {token}\r\n"
        head += f"Content-Type: {FORM}\r\nContent-Length: {size}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    def stored(self):
        return sorted(x for x in self.data.glob("pieces/*") if not x.name.startswith("mark-"))

    def received(self, job_id):
        """Claims a job as a worker would. Returns the claim, and the bytes of each part."""
        url = f"/internal/jobs/{job_id}"
        claim = ClaimReply(**self.worker.post(f"{url}/claim", json=WORKER.model_dump()).json())
        lease = {LEASE_HEADER: claim.lease}
        answers = {x: self.worker.get(f"{url}/parts/{x}", headers=lease) for x in claim.parts}
        return claim, {x: answer.raise_for_status().content for x, answer in answers.items()}

    def submit(self, *parts, **texts):
        answer = self.post(*parts, **texts)
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def job(self, job_id, wait=0):
        return self.user.get(f"/v1/jobs/{job_id}?wait={wait}").raise_for_status().json()

    def result(self, job_id):
        return self.job(job_id, wait=PATIENCE - 10)

    def file(self, job_id, name):
        return self.user.get(f"/v1/jobs/{job_id}/files/{name}")
