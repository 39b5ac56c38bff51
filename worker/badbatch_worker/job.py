"""One claimed job: fetch its parts, run the engine, and hand in what comes of it."""

import logging
import os
import stat
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import httpx

from badbatch.errors import BadbatchError
from badbatch.report import RESULT_FILES, Progress, Report
from badbatch.request import Request
from badbatch.supervisor import Engine
from badbatch_api.protocol import Problem, Submission
from badbatch_worker.api import Claim
from badbatch_worker.heartbeat import heartbeat

log = logging.getLogger(__name__)


def run_job(claim: Claim, engine: Engine, folder: Path, device: str) -> None:
    with heartbeat(claim, engine.stop) as on_progress:
        result: Report | Problem
        try:
            result = _shrink(claim, engine, folder, device, on_progress)
        except BadbatchError as error:
            result = _problem(error, folder)
        except (OSError, httpx.HTTPStatusError) as error:
            log.error("job %s: %s", claim.job_id, error)
            result = Problem(
                code="transfer_failed",
                message="The job's files could not be moved between the API and the worker.",
                remedy="Check the free disk space on both, and read the worker's log.",
            )
        claim.end(result)


def choose_device(asked: str, own: str) -> str:
    """A worker's own device stands for `auto`, and its own GPU for a plain `cuda`."""
    return own if asked in ("auto", own.partition(":")[0]) else asked


def _shrink(
    claim: Claim, engine: Engine, folder: Path, device: str, on_progress: Callable[[Progress], None]
) -> Report:
    request = _request(claim.submission, folder, device)
    for part in claim.submission.paths:
        (folder / part).parent.mkdir(exist_ok=True)
        claim.download(part, folder / part)
    report = engine.run(request, on_progress)
    for name in RESULT_FILES:
        path = Path(request.out, name)
        # The upload's code could write here, so a link or a pipe is not a result.
        if os.path.lexists(path) and stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                claim.upload(name, file)
    return report


def _request(submission: Submission, folder: Path, device: str) -> Request:
    def local(part: str | None) -> str | None:
        return part and str(folder / part)

    options = submission.options
    return Request(
        bundle=str(folder / submission.bundle),
        out=str(folder / "out"),
        code=tuple(str(folder / part) for part in submission.code),
        model=submission.factory or local(submission.model),
        state=local(submission.state),
        log=local(submission.log),
        options=replace(options, device=choose_device(options.device, device)),
    )


def _problem(error: BadbatchError, folder: Path) -> Problem:
    def for_user(text: str) -> str:
        # This worker's folder means nothing to them, and JSON cannot carry a lone surrogate.
        return text.replace(f"{folder}{os.sep}", "").encode(errors="replace").decode()

    return Problem(code=error.code, message=for_user(error.message), remedy=for_user(error.remedy))
