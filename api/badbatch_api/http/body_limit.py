"""Refuses a request whose body is too large, or stops arriving for too long."""

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from badbatch.contract.pieces import PIECE_BYTES, PIECES
from badbatch_api.environment import variable
from badbatch_api.http.errors import Refusal
from badbatch_api.http.views import EXPLAIN
from badbatch_api.limits import Limits

MAX_MESSAGE_BYTES = 16 << 20  # a worker's JSON or a log to explain, which is read into memory


class BodyLimit:
    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app, self._limits = app, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("POST", "PUT"):
            return await self._app(scope, receive, send)
        max_bytes = self._max_bytes(scope)
        if int(Headers(scope=scope).get("content-length", 0)) > max_bytes:
            return await too_large(max_bytes, scope["path"]).response()(scope, receive, send)
        return await self._app(scope, self._bounded(receive, scope), send)

    def _max_bytes(self, scope: Scope) -> int:
        if scope["path"] == EXPLAIN:
            return min(self._limits.max_upload, MAX_MESSAGE_BYTES)
        if scope["path"].startswith(PIECES):
            return min(self._limits.max_upload, PIECE_BYTES)
        if not scope["path"].startswith("/internal/"):
            return self._limits.max_upload
        # A result file holds the uploaded weights, and a little more.
        return MAX_MESSAGE_BYTES + (self._limits.max_upload if scope["method"] == "PUT" else 0)

    def _bounded(self, receive: Receive, scope: Scope) -> Receive:
        size, max_bytes = 0, self._max_bytes(scope)

        async def bounded() -> Message:
            nonlocal size
            with anyio.move_on_after(self._limits.stall_seconds):
                message = await receive()
                size += len(message.get("body", b""))
                if size > max_bytes:
                    raise too_large(max_bytes, scope["path"])
                return message
            silence = f"Nothing of the upload came for {self._limits.stall_seconds:g} s."
            raise Refusal.of("stalled", silence)

        return bounded


def too_large(max_bytes: int, path: str = "") -> Refusal:
    remedy = f"Run `badbatch shrink` where the files are, or have {variable('max_upload')} raised."
    if path == EXPLAIN:
        remedy = "Send its end, or run `badbatch explain` on it."
    elif max_bytes == PIECE_BYTES and path.startswith(PIECES):
        remedy = "Cut the file into pieces of that size."
    message = f"The upload is over this server's limit of {max_bytes:,} bytes."
    return Refusal.of("too_large", message, remedy)
