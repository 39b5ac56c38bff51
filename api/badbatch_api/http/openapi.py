"""Adds each route's errors and example answers to the OpenAPI description."""

import io
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from badbatch import __version__
from badbatch.client.remote.problem import Problem
from badbatch.cuda.explaining.explanation import explain
from badbatch.cuda.log import read_log
from badbatch_api.http import examples
from badbatch_api.http.errors import REFUSALS, ErrorBody
from badbatch_api.http.piece_routes import EXAMPLE, Digests
from badbatch_api.http.revealed import UPLOADS
from badbatch_api.http.views import SHARED, JobPage, Share, SharedView
from badbatch_api.store.job import Status

Json = dict[str, Any]

_OF_THE_DATABASE = ("internal", "no_database")
_OF_ANY_JOB = ("unauthorized", *_OF_THE_DATABASE)
_OF_ONE_JOB = ("no_such_job", *_OF_ANY_JOB)
_OF_A_BODY = ("bad_form", "cut_off", "stalled", "too_large", "not_a_form", "disk_full")
_OF_A_FORM = ("bad_part", "bad_option", "bad_parameter", "too_many_jobs", "missing_piece")
_OF_A_PIECE = ("bad_parameter", "stalled", "too_large", "disk_full", "no_storage", *_OF_ANY_JOB)


class DescribedApp(FastAPI):
    """Adds the examples after FastAPI has built the description, since it drops their nulls."""

    def openapi(self) -> Json:
        if self.openapi_schema:
            return self.openapi_schema
        document = super().openapi()
        answers = _answers()
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"] = answers[operation["operationId"]]
        schemas = document["components"]["schemas"]
        for unused in ("HTTPValidationError", "ValidationError"):
            schemas.pop(unused, None)
        return document


def _answers() -> dict[str, Json]:
    """Returns each route's responses, by the name of its function."""
    location = {"description": "The job's URL.", "schema": {"type": "string"}}
    stored = _json("The job is stored.", queued=examples.QUEUED)
    job = _json("The job.", running=examples.RUNNING, done=examples.DONE, failed=examples.FAILED)
    listed = JobPage(
        jobs=[examples.RUNNING], next=None, fingerprints={}, owner="ada", max_upload=32 << 30
    )
    page = _json("One page of jobs.", last=listed)
    stopping = _json("The job. It runs until its result is uploaded.", stopping=examples.STOPPING)
    file = _raw("The file, as an attachment.", "*/*", f'"""{examples.REPORT.cause}\n...')
    health = _raw("The API is up.", "application/json", {"status": "ok", "version": __version__})
    metrics = _raw("Prometheus's text format.", "text/plain", 'badbatch_jobs{status="queued"} 2.0')
    link = _json("The link.", made=Share(url=f"{SHARED}/{examples.SECRET}"))
    result = SharedView(
        name="bundle.pt", status=Status.DONE, report=examples.REPORT, files={}, left_out=[UPLOADS]
    )
    missing = _json("Those to send.", one=Digests(digests=[EXAMPLE]))
    full: Json = {"status": "disk_full", "version": __version__}
    return {
        "submit_job": {"202": stored | {"headers": {"Location": location}}}
        | _refusals(*_OF_A_BODY, *_OF_A_FORM, *_OF_ONE_JOB, "no_storage"),
        "missing_pieces": {"200": missing} | _refusals(*_OF_A_PIECE),
        "upload_piece": {"204": {"description": "The piece is stored."}}
        | _refusals(*_OF_A_PIECE, "cut_off", "bad_digest"),
        "list_jobs": {"200": page} | _refusals("bad_parameter", *_OF_ANY_JOB),
        "get_job": {"200": job} | _refusals("bad_parameter", *_OF_ONE_JOB),
        "download_file": {"200": file}
        | _refusals(*_OF_ONE_JOB, "no_such_file", "not_ready", "no_storage"),
        "cancel_job": {"200": stopping} | _refusals(*_OF_ONE_JOB),
        "delete_job": {"204": {"description": "The job is gone."}} | _refusals(*_OF_ONE_JOB),
        "share_job": {"200": link} | _refusals(*_OF_ONE_JOB, "not_ready"),
        "preview_share": {"200": _json("The result.", done=result)}
        | _refusals(*_OF_ONE_JOB, "not_ready"),
        "preview_shared_file": {"200": file} | _refusals(*_OF_ONE_JOB, "no_such_file", "not_ready"),
        "end_share": {"204": {"description": "The link is ended."}} | _refusals(*_OF_ONE_JOB),
        "explain_log": {"200": _raw("The explanation.", "application/json", _explained())}
        | _refusals(*_OF_A_BODY[:-1], "bad_part", "no_error", *_OF_ANY_JOB),
        "get_shared": {"200": _json("The result.", done=result)} | _refusals("no_such_share"),
        "download_shared": {"200": file} | _refusals("no_such_share", "no_such_file"),
        "health": {"200": health, "503": _raw("Its disk is full.", "application/json", full)},
        "metrics": {"200": metrics} | _refusals(*_OF_THE_DATABASE),
    }


def _explained() -> Json:
    log = io.BytesIO(b"Loss.cu:250: Assertion `t >= 0 && t < n_classes` failed.")
    return asdict(explain(read_log(log)))


def _refusals(*codes: str) -> Json:
    by_status: dict[int, dict[str, BaseModel]] = {}
    for code in codes:
        status, message, remedy = REFUSALS[code]
        problem = Problem(code=code, message=message, remedy=remedy)
        by_status.setdefault(status, {})[code] = ErrorBody(error=problem)
    return {
        str(status): _json(" ".join(f"`{code}`: {REFUSALS[code][1]}" for code in bodies), **bodies)
        for status, bodies in sorted(by_status.items())
    }


def _json(description: str, **bodies: BaseModel) -> Json:
    (model,) = {type(body) for body in bodies.values()}
    media = {
        "schema": {"$ref": f"#/components/schemas/{model.__name__}"},
        "examples": {key: {"value": body.model_dump(mode="json")} for key, body in bodies.items()},
    }
    return {"description": description, "content": {"application/json": media}}


def _raw(description: str, media_type: str, example: str | Json) -> Json:
    schema = {"type": "string" if isinstance(example, str) else "object"}
    media = {"schema": schema, "examples": {"typical": {"value": example}}}
    return {"description": description, "content": {media_type: media}}
