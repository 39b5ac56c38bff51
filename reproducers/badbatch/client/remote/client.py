"""`badbatch.Client`: submits jobs to a service, waits for them, and downloads their results."""

import functools
import math
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from badbatch.client.remote.connection import Connection
from badbatch.client.remote.job import JOBS, Job, report_of
from badbatch.client.remote.sending import send_job
from badbatch.client.remote.upload import parts_of
from badbatch.contract.options import takes_options
from badbatch.contract.request import DEFAULT_OUT, Request, StrPath
from badbatch.contract.urls import refuse_url
from badbatch.output.display import Report, shown
from badbatch.output.progress import ProgressLine
from badbatch.output.results.files import RESULT_FILES
from badbatch.output.results.folder import ResultFolder, claim, writing_to

POLL_SECONDS = 1.0  # how stale the progress line may be; a job's end is seen at once


class Client:
    """A client of a badbatch service. The token defaults to BADBATCH_TOKEN.

    Progress goes to stderr. Once the service has answered, every call waits through its restarts.
    """

    def __init__(self, url: str, token: str | None = None, *, quiet: bool = False) -> None:
        self._service = Connection(url, token or os.environ.get("BADBATCH_TOKEN", ""))
        self._quiet = quiet

    @takes_options
    def shrink(self, bundle: StrPath, *, out: StrPath = DEFAULT_OUT, **keywords: Any) -> Report:
        """Submits, waits and downloads. Ctrl-C ends the search, and keeps the best so far.

        `keywords` are the files `code`, `model`, `state` and `log`, as in `badbatch shrink`.
        """
        refuse_url(out)
        request = Request.of(bundle, out=out, **keywords)
        with claim(Path(out), RESULT_FILES) as own:
            return self.run(request, own)

    def run(self, request: Request, own: ResultFolder) -> Report:
        """Does what `shrink` does, for a caller that has claimed the folder already."""
        job = self._submit(request)
        try:
            job = self.wait(job.id)
        except KeyboardInterrupt:
            job = self.wait(self.cancel(job.id).id)
        return self._download(job, own, Path(request.bundle))

    @takes_options
    def submit(self, bundle: StrPath, **keywords: Any) -> Job:
        """Uploads a bundle's file, and returns the new job.

        `keywords` are the files `code`, `model`, `state` and `log`, as in `badbatch shrink`.
        """
        return self._submit(Request.of(bundle, **keywords))

    def job(self, job_id: str) -> Job:
        """Returns the job as it is now."""
        with self._line() as line:
            return self._service.ask(Job, "GET", _path(job_id), line)

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Returns the job once it has ended, or as it is after `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._line() as line:
            while True:
                hold = max(0, min(POLL_SECONDS, deadline - time.monotonic()))
                job = self._service.ask(Job, "GET", f"{_path(job_id)}?wait={hold:.3f}", line)
                if job.ended or time.monotonic() >= deadline:
                    return job
                if job.waiting:
                    line.say(f"queued: {job.waiting}")
                else:
                    line.show(job.progress)

    def cancel(self, job_id: str) -> Job:
        """Asks the job to stop. It ends once its worker has uploaded the best result so far."""
        with self._line() as line:
            return self._service.ask(Job, "POST", f"{_path(job_id)}/cancel", line)

    def download(self, job_id: str, out: StrPath = DEFAULT_OUT) -> Report:
        """Writes an ended job's files to `out`. For a job that has none, raises the reason."""
        refuse_url(out)
        job = self.job(job_id)
        with claim(Path(out), RESULT_FILES) as own:
            return self._download(job, own)

    def _submit(self, request: Request) -> Job:
        with self._line() as line:
            return send_job(self._service, parts_of(request, line.keep), line)

    def _download(self, job: Job, own: ResultFolder, bundle: Path | None = None) -> Report:
        report = report_of(job)

        def fetch(target: Path) -> None:
            line.say("downloading", target.name)
            path = f"{_path(job.id)}/files/{target.name}"
            with self._service.request("GET", path) as answer, target.open("wb") as file:
                file.writelines(answer.iter_bytes())

        with self._line() as line, own.staging() as staged, writing_to(staged.parent):
            for target in (staged / name for name in RESULT_FILES if name in job.files):
                self._service.retry(functools.partial(fetch, target), line)
            return shown(report, own.publish(staged, bundle))

    def _line(self) -> ProgressLine:
        return ProgressLine.on_stderr(self._quiet)


def _path(job_id: str) -> str:
    return f"{JOBS}/{quote(job_id, safe='')}"
