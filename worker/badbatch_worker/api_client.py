"""The worker's HTTP client for the API's `/internal` routes."""

from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import quote

import httpx
import tenacity

from badbatch.client.remote.problem import Problem
from badbatch.contract.errors import BadInput
from badbatch.contract.report import Progress, Report
from badbatch_api.protocol import (
    LEASE_HEADER,
    Candidate,
    CheckIn,
    CheckInReply,
    ClaimReply,
    Heartbeat,
    HeartbeatReply,
    JobResult,
    PartInfo,
    Submission,
    WorkerInfo,
)
from badbatch_api.settings import WORKER_TOKEN

BLOCK_BYTES = 1 << 20
RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 60.0


def is_outage(error: BaseException) -> bool:
    """Returns whether the API, its database or its storage may be restarting."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (502, 503, 504)
    return isinstance(error, httpx.TransportError)


_through_outages = tenacity.retry(
    retry=tenacity.retry_if_exception(is_outage),
    # Only the pauses count, since a large transfer may fail after an hour.
    stop=lambda attempts: attempts.idle_for >= MAX_RETRY_SECONDS,
    wait=tenacity.wait_fixed(RETRY_SECONDS),
    reraise=True,
)


class JobUnavailable(Exception):
    """The job has ended, was deleted, or belongs to another worker."""


def connect(server: str, token: str) -> httpx.Client:
    """Returns a client, after checking that the API answers and accepts the token."""
    try:
        client = httpx.Client(
            base_url=f"{server.rstrip('/')}/internal",
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(30, connect=5),
            transport=httpx.HTTPTransport(),  # naming one keeps HTTP_PROXY from seeing the token
        )
        status = client.get("/hello").status_code
    except (httpx.TransportError, httpx.InvalidURL) as error:
        remedy = "Start `badbatch serve`, and give --server its URL, such as http://HOST:8000."
        raise BadInput("no_server", f"Cannot reach {server}: {error}", remedy) from error
    if status == httpx.codes.UNAUTHORIZED:
        raise _bad_token(server)
    if status != httpx.codes.NO_CONTENT:
        remedy = "Give --server the URL of `badbatch serve`, with no path."
        raise BadInput("no_server", f"{server} answered with status {status}.", remedy)
    return client


def check_in(client: httpx.Client, info: WorkerInfo, keeps: tuple[str, ...] = ()) -> CheckInReply:
    message = CheckIn(**info.model_dump(), keeps=keeps)
    answer = client.post("/check-in", json=message.model_dump(), timeout=5)
    if answer.status_code == httpx.codes.UNAUTHORIZED:
        raise _bad_token("The server")
    if answer.status_code == httpx.codes.FORBIDDEN and answer.content.startswith(b'{"error"'):
        raise BadInput(**answer.json()["error"])
    return CheckInReply.model_validate_json(answer.raise_for_status().content)


def check_out(client: httpx.Client, info: WorkerInfo) -> None:
    client.post("/check-out", json=info.model_dump(), timeout=2)


@dataclass(frozen=True)
class Claim:
    """A job that this worker holds. Any method may raise `JobUnavailable`."""

    client: httpx.Client
    job_id: str
    lease: str
    submission: Submission
    parts: dict[str, PartInfo]
    resume: Candidate | None = None

    @classmethod
    def take(cls, client: httpx.Client, job_id: str, info: WorkerInfo) -> "Claim":
        url = f"/jobs/{quote(job_id, safe='')}/claim"
        answer = _checked(client.post(url, json=info.model_dump()))
        given = ClaimReply.model_validate_json(answer.content)
        return cls(client, job_id, given.lease, given.submission, given.parts, given.resume)

    def heartbeat(self, progress: Progress | None) -> HeartbeatReply:
        answer = self._post("heartbeat", Heartbeat(progress=progress))
        return HeartbeatReply.model_validate_json(answer.content)

    @_through_outages
    def download(self, part: str, path: Path) -> None:
        """Writes a part to a new file. After an outage, it goes on from the bytes that it has."""
        with path.open("ab") as file:
            headers = self._headers | {"Range": f"bytes={file.tell()}-"}
            with self.client.stream("GET", self._url(f"parts/{part}"), headers=headers) as answer:
                if _checked(answer).status_code != httpx.codes.PARTIAL_CONTENT:
                    file.truncate(0)
                file.writelines(answer.iter_bytes())

    @_through_outages
    def upload(self, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
        _checked(self.client.put(self._url(f"files/{name}"), content=blocks, headers=self._headers))

    @_through_outages
    def end(self, result: Report | Problem) -> None:
        self._post("end", JobResult(result=result))

    @_through_outages
    def abandon(self) -> None:
        """Gives the job back, to resume as if this worker had been lost."""
        _checked(self.client.post(self._url("abandon"), headers=self._headers))

    def release(self) -> None:
        _checked(self.client.post(self._url("release"), headers=self._headers, timeout=2))

    def _post(self, route: str, message: Heartbeat | JobResult) -> httpx.Response:
        body = message.model_dump(mode="json")
        return _checked(self.client.post(self._url(route), json=body, headers=self._headers))

    def _url(self, route: str) -> str:
        return quote(f"/jobs/{self.job_id}/{route}")

    @property
    def _headers(self) -> dict[str, str]:
        return {LEASE_HEADER: self.lease}


def _bad_token(server: str) -> BadInput:
    remedy = f"Set {WORKER_TOKEN} to the server's, or to one from `badbatch token create --worker`."
    return BadInput("unauthorized", f"{server} refused this worker's token.", remedy)


def _checked(answer: httpx.Response) -> httpx.Response:
    if answer.status_code == httpx.codes.CONFLICT:
        raise JobUnavailable
    return answer.raise_for_status()
