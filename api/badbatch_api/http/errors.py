"""Turns every exception into a response of the form `{"error": {"code", "message", "remedy"}}`."""

import errno
import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from badbatch.client.remote.problem import Problem
from badbatch.contract.errors import BadbatchError, BadInput
from badbatch_api.http.views import JOBS
from badbatch_api.protocol import Message
from badbatch_api.store.files import MissingPiece
from badbatch_api.store.storage import StorageDown

_USE_A_FORM = "Send multipart/form-data, as `curl -F bundle=@bundle.pt` does."

# By code: the status, and the usual message and remedy. /docs shows these as its examples.
REFUSALS = {
    "bad_form": (400, "The form is malformed.", _USE_A_FORM),
    "cut_off": (400, "The form ends before its last part does.", "Send it again."),
    "unauthorized": (401, "The token is missing or wrong.", "Send `Authorization: Bearer TOKEN`."),
    "no_such_job": (404, "You have no job with that id.", f"GET {JOBS} lists them."),
    "no_such_file": (404, "The job has no such file.", "The job's `files` lists what it has."),
    "no_such_share": (404, "This link opens nothing.", "Ask its sender for a new one."),
    "stalled": (408, "Nothing of the upload came for 60 s.", "Send it again."),
    "not_ready": (409, "The job is still running.", "Wait for it to end."),
    "missing_piece": (409, "The server lacks a piece of a file.", "Ask again, and send it."),
    "too_large": (413, "The upload is over this server's limit.", "Run `badbatch shrink` locally."),
    "not_a_form": (415, "The request is not a multipart form.", _USE_A_FORM),
    "bad_part": (422, "A part is missing or wrong.", "With curl, add -F bundle=@bundle.pt."),
    "bad_option": (422, "An option cannot have that value.", "Give a number of seconds above 0."),
    "bad_parameter": (422, "A parameter is wrong.", "See /docs for what the routes take."),
    "bad_digest": (422, "The piece does not have that SHA-256.", "Send it again."),
    "no_error": (422, "The log shows no error.", "Keep standard error in it too."),
    "too_many_jobs": (429, "You have too many queued jobs.", "Wait for one to start."),
    "internal": (500, "The server failed.", "Its log says why. Please report that."),
    "no_database": (503, "The server's database does not answer.", "Try again soon."),
    "no_storage": (503, "The server's storage does not answer.", "Try again soon."),
    "disk_full": (507, "The server's disk is full.", "Delete old jobs."),
}
_HEADERS = {  # by status
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "10"},
    503: {"Retry-After": "5"},
}

log = logging.getLogger(__name__)


class ErrorBody(Message):
    """The body of every refusal."""

    error: Problem


class Refusal(BadbatchError):
    """An error with its HTTP status. A plain `BadInput` is a 422."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        remedy: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(code, message, remedy)
        self.status, self.headers = status, headers

    @classmethod
    def of(cls, code: str, message: str = "", remedy: str = "") -> "Refusal":
        """Returns one of `REFUSALS`, with its usual words wherever none are given."""
        status, usual_message, usual_remedy = REFUSALS[code]
        headers = _HEADERS.get(status)
        return cls(status, code, message or usual_message, remedy or usual_remedy, headers)

    def response(self) -> JSONResponse:
        problem = Problem(code=self.code, message=self.message, remedy=self.remedy)
        return JSONResponse(ErrorBody(error=problem).model_dump(), self.status, self.headers)


def handle_errors(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        return as_refusal(error).response()

    # Starlette logs a traceback for what reaches the handler for `Exception`. Expected errors are
    # registered by their own types, which keeps them out of the log.
    expected = (BadbatchError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, MissingPiece, StorageDown, OSError, OperationalError, Exception):
        app.add_exception_handler(kind, handle)


def as_refusal(error: Exception) -> Refusal:
    see_docs = "See /docs for the routes and what they take."
    match error:
        case Refusal():
            return error
        case BadInput():
            return Refusal(422, error.code, error.message, error.remedy)
        case RequestValidationError():
            faults = (f"`{fault['loc'][-1]}`: {fault['msg']}." for fault in error.errors())
            return Refusal.of("bad_parameter", " ".join(faults), see_docs)
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Refusal(error.status_code, code, f"{error.detail}.", see_docs, error.headers)
        case ClientDisconnect():
            return Refusal.of("cut_off", "The upload was cut off.")
        case MissingPiece():
            remedy = "Ask again which pieces are missing, and send those."
            return Refusal.of("missing_piece", remedy=remedy)
        case StorageDown():
            log.error("the bucket failed: %s", error)
            return Refusal.of("no_storage")
        case _ if _is_of_full_disk(error):
            log.error("the disk is full")
            return Refusal.of("disk_full")
        case OperationalError():
            log.error("the database failed: %s", error.orig)
            return Refusal.of("no_database")
        case OSError():
            log.error("a request failed", exc_info=error)
    return Refusal.of("internal")


def _is_of_full_disk(error: Exception) -> bool:
    if isinstance(error, OperationalError):
        return "disk is full" in str(error.orig)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
