"""Runs one claimed job: downloads its files, runs the engine, and uploads the result."""

import io
import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import httpx

from badbatch.client.remote.problem import Problem
from badbatch.contract.errors import BadbatchError
from badbatch.contract.report import Progress, Report
from badbatch.contract.request import Request
from badbatch.output.markdown import markdown
from badbatch.output.results.files import MINIMAL_BUNDLE, REPORT_JSON, REPORT_MARKDOWN, TEST_FILE
from badbatch.processes.supervisor import EngineKilled
from badbatch_worker.api_client import Claim
from badbatch_worker.heartbeat import heartbeat
from badbatch_worker.sandbox.folder import open_result
from badbatch_worker.sandbox.sandboxed_engine import SandboxedEngine

MAX_TEST_BYTES = 64 << 20
MAX_PROBLEM_CHARACTERS = 8000

log = logging.getLogger(__name__)


def run_job(claim: Claim, engine: SandboxedEngine, device: str) -> None:
    with heartbeat(claim, engine.stop) as on_progress:
        result: Report | Problem
        was_killed = False
        try:
            result = _shrink(claim, engine, device, on_progress)
        except BadbatchError as error:
            result, was_killed = _problem(error, engine.folder), isinstance(error, EngineKilled)
        except (OSError, httpx.HTTPStatusError) as error:
            log.error("job %s: %s", claim.job_id, error)
            result = Problem(
                code="transfer_failed",
                message="The job's files could not be moved between the API and the worker.",
                remedy="Check the free disk space on both, and read the worker's log.",
            )
        if was_killed or not engine.folder.exists():  # neither says anything about the bundle
            log.warning("job %s lost its %s", claim.job_id, "engine" if was_killed else "folder")
            claim.abandon()
        else:
            claim.end(result)


def choose_device(asked: str, own: str) -> str:
    """Returns a job's device. `auto` is the worker's own, and any GPU is the one it reserved."""
    return own if asked == "auto" or asked[:4] == own[:4] == "cuda" else asked


def _shrink(
    claim: Claim, engine: SandboxedEngine, device: str, on_progress: Callable[[Progress], None]
) -> Report:
    request = _request(claim, engine.folder, device)
    for part in claim.submission.paths:
        (engine.folder / part).parent.mkdir(exist_ok=True)
        claim.download(part, engine.folder / part)
    report = engine.run(request, on_progress)
    for name, limit in ((MINIMAL_BUNDLE, engine.limits.job_disk), (TEST_FILE, MAX_TEST_BYTES)):
        if (
            not _upload_result_file(claim, Path(request.out), name, limit)
            and report.outcome == "shrunk"
        ):
            note = f"{name} is left out: it was not a plain file of at most {limit:,} bytes."
            report = report.model_copy(update={"notes": [*report.notes, note]})
    # Written anew from the report that was validated, which also has the limits' notes.
    claim.upload(REPORT_JSON, io.BytesIO(f"{report.model_dump_json(indent=2)}\n".encode()))
    claim.upload(REPORT_MARKDOWN, io.BytesIO(markdown(report).encode()))
    return report


def _upload_result_file(claim: Claim, out: Path, name: str, limit: int) -> bool:
    """Uploads a file that the engine wrote. False if it is absent, not plain, or too large."""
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
        state=(str(folder / submission.state),) if submission.state else (),
        log=local(submission.log),
        options=replace(options, device=choose_device(options.device, device)),
        resume=claim.resume,
    )


def _problem(error: BadbatchError, folder: Path) -> Problem:
    def for_user(text: str) -> str:
        # The worker's temporary folder means nothing to the user, so paths are shown without it.
        return text.replace(f"{folder}{os.sep}", "")[:MAX_PROBLEM_CHARACTERS]

    # Uploaded code can forge an error, and its code ends up in logs and metrics.
    code = error.code if re.fullmatch(r"[a-z_]{1,40}", error.code) else "internal"
    return Problem(code=code, message=for_user(error.message), remedy=for_user(error.remedy))
