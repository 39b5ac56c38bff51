"""The worker's side of the `/internal` routes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote

import httpx

from badbatch.errors import BadInput
from badbatch.report import Progress, Report
from badbatch_api.protocol import (
    LEASE_HEADER,
    LEASE_SECONDS,
    Assignment,
    Ending,
    Heartbeat,
    Problem,
    Renewal,
    Submission,
)
from badbatch_api.settings import WORKER_TOKEN

BLOCK_BYTES = 1 << 20
RETRY_SECONDS = 0.5

T = TypeVar("T")


class NotOurs(Exception):
    """The job has ended, was deleted, or belongs to another worker."""


def connect(server: str, token: str) -> httpx.Client:
    """A client that has been seen to work."""
    try:
        client = httpx.Client(
            base_url=f"{server.rstrip('/')}/internal",
            headers={"Authorization": f"Bearer {token}"},
            timeout=LEASE_SECONDS,
            transport=httpx.HTTPTransport(),  # naming one keeps HTTP_PROXY from seeing the token
        )
        status = client.get("/hello").status_code
    except (httpx.TransportError, httpx.InvalidURL) as error:
        remedy = "Start `badbatch serve`, and give --server its URL, such as http://HOST:8000."
        raise BadInput("no_server", f"Cannot reach {server}: {error}", remedy) from error
    if status == httpx.codes.UNAUTHORIZED:
        remedy = f"Set {WORKER_TOKEN} to the value that the server was started with."
        raise BadInput("unauthorized", f"{server} refused this worker's token.", remedy)
    if status != httpx.codes.NO_CONTENT:
        remedy = "Give --server the URL of `badbatch serve`, with no path."
        raise BadInput("no_server", f"{server} answered with status {status}.", remedy)
    return client


@dataclass(frozen=True)
class Claim:
    """A job that this worker holds. Any method may raise `NotOurs`."""

    client: httpx.Client
    job_id: str
    lease: str
    submission: Submission

    @classmethod
    def take(cls, client: httpx.Client, job_id: str) -> "Claim":
        answer = _checked(client.post(f"/jobs/{quote(job_id, safe='')}/claim"))
        assignment = Assignment.model_validate_json(answer.content)
        return cls(client, job_id, assignment.lease, assignment.submission)

    def heartbeat(self, progress: Progress | None) -> Renewal:
        answer = self._post("heartbeat", Heartbeat(progress=progress))
        return Renewal.model_validate_json(answer.content)

    def download(self, part: str, path: Path) -> None:
        def attempt() -> None:
            url = self._url(f"parts/{part}")
            stream = self.client.stream("GET", url, headers=self._headers)
            with stream as answer, path.open("wb") as file:
                file.writelines(_checked(answer).iter_bytes())

        _patiently(attempt)

    def upload(self, name: str, file: IO[bytes]) -> None:
        def attempt() -> None:
            file.seek(0)
            blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
            url = self._url(f"files/{name}")
            _checked(self.client.put(url, content=blocks, headers=self._headers))

        _patiently(attempt)

    def end(self, result: Report | Problem) -> None:
        _patiently(lambda: self._post("end", Ending(result=result)))

    def release(self) -> None:
        _checked(self.client.post(self._url("release"), headers=self._headers, timeout=2))

    def _post(self, route: str, message: Heartbeat | Ending) -> httpx.Response:
        body = message.model_dump(mode="json")
        return _checked(self.client.post(self._url(route), json=body, headers=self._headers))

    def _url(self, route: str) -> str:
        return quote(f"/jobs/{self.job_id}/{route}")

    @property
    def _headers(self) -> dict[str, str]:
        return {LEASE_HEADER: self.lease}


def _checked(answer: httpx.Response) -> httpx.Response:
    if answer.status_code == httpx.codes.CONFLICT:
        raise NotOurs
    return answer.raise_for_status()


def _patiently(call: Callable[[], T]) -> T:
    """Rides out a restart of the API, for as long as the lease may still be good."""
    for _ in range(int(LEASE_SECONDS / RETRY_SECONDS)):
        try:
            return call()
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            time.sleep(RETRY_SECONDS)
    return call()
