"""Runs one claimed job: downloads its files, runs the engine, and uploads the result."""

import functools
import io
import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import httpx

from badbatch.client.remote.problem import Problem
from badbatch.contract.errors import BadbatchError
from badbatch.contract.report import Progress, Report
from badbatch.contract.request import Request
from badbatch.output.markdown import markdown
from badbatch.output.results.files import MINIMAL_BUNDLE, REPORT_JSON, REPORT_MARKDOWN, TEST_FILE
from badbatch.processes.supervisor import EngineKilled
from badbatch_api.protocol import MAX_NAME_BYTES, Submission
from badbatch_worker.api_client import Claim, is_outage
from badbatch_worker.heartbeat import heartbeat
from badbatch_worker.kept_files import KeptFiles
from badbatch_worker.sandbox.folder import open_result
from badbatch_worker.sandbox.sandboxed_engine import SandboxedEngine

MAX_TEST_BYTES = 64 << 20
MAX_PROBLEM_CHARACTERS = 8000

log = logging.getLogger(__name__)


def run_job(claim: Claim, engine: SandboxedEngine, device: str, kept: KeptFiles) -> None:
    with heartbeat(claim, engine.stop) as on_progress:
        result: Report | Problem
        was_killed = False
        try:
            result = _shrink(claim, engine, _fetch(claim, engine.folder, device, kept), on_progress)
        except BadbatchError as error:
            result, was_killed = _problem(error, engine.folder), isinstance(error, EngineKilled)
        except (OSError, httpx.HTTPStatusError) as error:
            if is_outage(error):
                raise  # it says nothing about the job, which is queued again when its lease ends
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
    claim: Claim, engine: SandboxedEngine, request: Request, on_progress: Callable[[Progress], None]
) -> Report:
    report = engine.run(request, on_progress)
    for name, limit in ((MINIMAL_BUNDLE, engine.limits.job_disk), (TEST_FILE, MAX_TEST_BYTES)):
        is_uploaded = _upload_result_file(claim, Path(request.out), name, limit)
        if not is_uploaded and report.outcome == "shrunk":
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


def _fetch(claim: Claim, folder: Path, device: str, kept: KeptFiles) -> Request:
    """Puts the job's files into its folder, and returns the request for them."""
    submission, options = claim.submission, claim.submission.options
    local = {part: folder / "parts" / _own_name(submission, part) for part in submission.roles}
    for part, path in local.items():
        if part not in claim.parts:
            message = f"The service's storage has lost {submission.name_of(part)}."
            raise BadbatchError("transfer_failed", message, "Send the job again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        fetch = functools.partial(claim.download, part, path)
        kept.place(claim.job_id, claim.parts[part], path, fetch)
    return Request(
        bundle=str(local[submission.bundle]),
        out=str(folder / "out"),
        code=tuple(str(local[part]) for part in submission.code),
        model=submission.factory or (submission.model and str(local[submission.model])),
        state=(str(local[submission.state]),) if submission.state else (),
        log=submission.log and str(local[submission.log]),
        options=replace(options, device=choose_device(options.device, device)),
        resume=claim.resume,
    )


def _own_name(submission: Submission, part: str) -> PurePosixPath:
    """Returns a place for a part under the user's own name for it, which errors then show.

    Loose code shares a folder, since it may open its neighbours. Any other part has its own.
    """
    path, name = PurePosixPath(part), PurePosixPath(submission.name_of(part)).name
    if part in submission.code and path.suffix != ".zip":
        return path
    is_plain = name.isprintable() and name.strip(".") and len(name.encode()) <= MAX_NAME_BYTES
    return PurePosixPath(path.stem, name if is_plain else path.name)


def _problem(error: BadbatchError, folder: Path) -> Problem:
    def for_user(text: str) -> str:
        # The worker's temporary folder means nothing to the user, so paths are shown without it.
        shortened = re.sub(rf"{re.escape(str(folder))}/(parts/[^/]+/)?", "", text)
        return shortened[:MAX_PROBLEM_CHARACTERS]

    # Uploaded code can forge an error, and its code ends up in logs and metrics.
    code = error.code if re.fullmatch(r"[a-z_]{1,40}", error.code) else "internal"
    return Problem(code=code, message=for_user(error.message), remedy=for_user(error.remedy))
