"""One claimed job: fetch its parts, run the engine, and hand in what comes of it."""

import io
import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import httpx

from badbatch.emit.markdown import markdown
from badbatch.errors import BadbatchError
from badbatch.remote.problem import Problem
from badbatch.report import (
    MINIMAL_BUNDLE,
    REPORT_JSON,
    REPORT_MARKDOWN,
    TEST_FILE,
    Progress,
    Report,
)
from badbatch.request import Request
from badbatch_worker.api import Claim
from badbatch_worker.heartbeat import heartbeat
from badbatch_worker.sandbox.cell import Cell
from badbatch_worker.sandbox.folder import open_result

MAX_TEST_BYTES = 64 << 20
MAX_PROBLEM_CHARACTERS = 8000

log = logging.getLogger(__name__)


def run_job(claim: Claim, cell: Cell, device: str) -> None:
    with heartbeat(claim, cell.stop) as on_progress:
        result: Report | Problem
        try:
            result = _shrink(claim, cell, device, on_progress)
        except BadbatchError as error:
            result = _problem(error, cell.folder)
        except (OSError, httpx.HTTPStatusError) as error:
            log.error("job %s: %s", claim.job_id, error)
            result = Problem(
                code="transfer_failed",
                message="The job's files could not be moved between the API and the worker.",
                remedy="Check the free disk space on both, and read the worker's log.",
            )
        claim.end(result)


def choose_device(asked: str, own: str) -> str:
    """A worker's own device stands for `auto`, and its own GPU for any that it did not reserve."""
    return own if asked == "auto" or asked[:4] == own[:4] == "cuda" else asked


def _shrink(
    claim: Claim, cell: Cell, device: str, on_progress: Callable[[Progress], None]
) -> Report:
    request = _request(claim, cell.folder, device)
    for part in claim.submission.paths:
        (cell.folder / part).parent.mkdir(exist_ok=True)
        claim.download(part, cell.folder / part)
    report = cell.run(request, on_progress)
    for name, limit in ((MINIMAL_BUNDLE, cell.limits.job_disk), (TEST_FILE, MAX_TEST_BYTES)):
        if not _hand_in(claim, Path(request.out), name, limit) and report.outcome == "shrunk":
            note = f"{name} is left out: it was not a plain file of at most {limit:,} bytes."
            report = report.model_copy(update={"notes": [*report.notes, note]})
    # Written anew from the report that was validated, which also has the limits' notes.
    claim.upload(REPORT_JSON, io.BytesIO(f"{report.model_dump_json(indent=2)}\n".encode()))
    claim.upload(REPORT_MARKDOWN, io.BytesIO(markdown(report).encode()))
    return report


def _hand_in(claim: Claim, out: Path, name: str, limit: int) -> bool:
    if (file := open_result(out, name)) is None:
        return False
    with file:
        if fits := os.fstat(file.fileno()).st_size <= limit:
            claim.upload(name, file)
    return fits


def _request(claim: Claim, folder: Path, device: str) -> Request:
    def local(part: str | None) -> str | None:
        return part and str(folder / part)

    submission = claim.submission
    options = submission.options
    return Request(
        bundle=str(folder / submission.bundle),
        out=str(folder / "out"),
        code=tuple(str(folder / part) for part in submission.code),
        model=submission.factory or local(submission.model),
        state=local(submission.state),
        log=local(submission.log),
        options=replace(options, device=choose_device(options.device, device)),
        resume=claim.resume,
    )


def _problem(error: BadbatchError, folder: Path) -> Problem:
    def for_user(text: str) -> str:
        # This worker's folder means nothing to them.
        return text.replace(f"{folder}{os.sep}", "")[:MAX_PROBLEM_CHARACTERS]

    # An upload can word the error, and a code ends up in logs and metrics.
    code = error.code if re.fullmatch(r"[a-z_]{1,40}", error.code) else "internal"
    return Problem(code=code, message=for_user(error.message), remedy=for_user(error.remedy))
