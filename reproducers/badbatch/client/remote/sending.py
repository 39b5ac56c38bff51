"""Sends a job's form. Of a large file, it sends only the pieces that the service lacks."""

import hashlib
import io
import uuid
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import httpx
import tenacity
from pydantic import BaseModel

from badbatch.client.remote.connection import Connection
from badbatch.client.remote.job import JOBS, Job
from badbatch.client.remote.upload import Part
from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.contract.pieces import LIST_TYPE, PIECES, Cutter
from badbatch.output.progress import ProgressLine

MAX_INLINE_BYTES = 1 << 20  # sending this much again takes no longer than asking about it
PIECES_AT_ONCE = 4


class _Limits(BaseModel):
    max_upload: int


class _Missing(BaseModel):
    digests: list[str]


# A piece is gone if the job that held it was deleted between the question and the form.
@tenacity.retry(
    retry=tenacity.retry_if_exception(
        lambda error: isinstance(error, BadbatchError) and error.code == "missing_piece"
    ),
    stop=tenacity.stop_after_attempt(3),
    reraise=True,
)
def send_job(service: Connection, parts: Sequence[Part], line: ProgressLine) -> Job:
    size = sum(part.size for part in parts)
    limit = service.ask(_Limits, "GET", f"{JOBS}?limit=1", line).max_upload
    if size > limit:
        message = f"The upload has {size:,} bytes, and the server takes {limit:,}."
        remedy = "Run it without `--server`, or have BADBATCH_MAX_UPLOAD raised there."
        raise BadInput("too_large", message, remedy)
    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        sender = _Sender(service, pool, line, size)
        form = [(part.name, sender.field(part)) for part in parts]
        sender.finish()
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    return service.ask(Job, "POST", JOBS, line, files=form, headers=headers)


class _Sender:
    """Reads each file once, and has a few of its pieces under way at a time."""

    def __init__(
        self, service: Connection, pool: ThreadPoolExecutor, line: ProgressLine, size: int
    ) -> None:
        self._service, self._pool, self._line, self._size = service, pool, line, size
        self._under_way: deque[tuple[str, bytes, Future[bool]]] = deque()
        self._done = self._spared = 0

    def field(self, part: Part) -> tuple[str | None, bytes, str | None]:
        """Returns a part's file name, content and type in the form."""
        self._show_progress()
        if part.size <= MAX_INLINE_BYTES or not part.filename:
            part.write_to(content := io.BytesIO())
            self._done += part.size
            return part.filename, content.getvalue(), part.filename and "application/octet-stream"
        digests: list[str] = []
        cutter = Cutter(lambda piece: digests.append(self._start(piece)))
        part.write_to(cutter)
        cutter.close()
        return part.filename, "\n".join(digests).encode(), LIST_TYPE

    def finish(self) -> None:
        while self._under_way:
            self._finish_oldest()
        if self._spared:
            self._line.keep(f"the service already had {_amount(self._spared)} of the upload")

    def _start(self, piece: bytes) -> str:
        digest = hashlib.sha256(piece).hexdigest()
        if len(self._under_way) == PIECES_AT_ONCE:
            self._finish_oldest()
        self._under_way.append((digest, piece, self._pool.submit(self._send, digest, piece)))
        return digest

    def _finish_oldest(self) -> None:
        digest, piece, attempt = self._under_way.popleft()
        try:
            was_sent = attempt.result()
        except httpx.RequestError:  # the waiting is done in this thread, where Ctrl-C ends it
            was_sent = self._service.retry(lambda: self._send(digest, piece), self._line)
        self._done += len(piece)
        self._spared += 0 if was_sent else len(piece)
        self._show_progress()

    def _send(self, digest: str, piece: bytes) -> bool:
        """Sends a piece unless the service has it. Returns whether it did."""
        question = {"digests": [digest]}
        missing = self._service.ask_once(_Missing, "POST", f"{PIECES}/missing", json=question)
        if not missing.digests:
            return False
        # As a stream, since httpx keeps a body of bytes in a cycle that only the collector frees.
        body, headers = io.BytesIO(piece), {"Content-Length": str(len(piece))}
        with (
            body,
            self._service.request("PUT", f"{PIECES}/{digest}", content=body, headers=headers),
        ):
            return True

    def _show_progress(self) -> None:
        share = min(self._done / max(self._size, 1), 1)
        self._line.say("uploading", f"{share:.0%} of {_amount(self._size)}", share)


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
