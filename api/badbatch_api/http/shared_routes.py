"""The `/shared` routes, which open one result to whoever has its link. They need no token.

They give out nothing of the upload: no minimal.pt, no picture, and no test with the model's code.
What they give is masked again, since an earlier release may have written it.
"""

import re
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from badbatch.contract.report import Report, masked_report
from badbatch.output.results.files import COPY_OF, REPORT_JSON, REPORT_MARKDOWN, TEST_FILE
from badbatch.secrets.literals import masked_file
from badbatch.secrets.patterns import masked
from badbatch_api.http import page
from badbatch_api.http.auth import CurrentService
from badbatch_api.http.errors import Refusal
from badbatch_api.http.examples import SECRET
from badbatch_api.http.views import SHARED, SharedView
from badbatch_api.service import Service
from badbatch_api.store.job import Job

MAX_TEST_BYTES = 1 << 16
_EMBEDS = re.compile(rf"^((PACKED|SOURCES|SCRIPT) = |{COPY_OF})".encode(), re.MULTILINE)
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "none",
}

Secret = Annotated[str, Path(description="The end of the link.", examples=[SECRET])]
FileName = Annotated[str, Path(description="A key of its `files`.", examples=[REPORT_MARKDOWN])]

router = APIRouter(prefix=SHARED, tags=["shared results"])


@router.get("/{secret}", response_model=SharedView)
def get_shared(secret: Secret, request: Request, service: CurrentService) -> Response:
    """A shared result. A browser gets the page that shows it."""
    if "text/html" in request.headers.get("accept", ""):
        return page.file("index.html")
    job, report = _shared(secret, service)
    files = {name: f"{SHARED}/{secret}/files/{name}" for name in _files(job, report, service)}
    shown = SharedView(name=job.submission.name, status=job.status, report=report, files=files)
    return Response(shown.model_dump_json(), media_type="application/json", headers=_HEADERS)


@router.get("/{secret}/files/{name}", response_class=Response)
def download_shared(secret: Secret, name: FileName, service: CurrentService) -> Response:
    """One of a shared result's files."""
    files = _files(*_shared(secret, service), service)
    if name not in files:
        remedy = "The result's `files` lists what it has."
        raise Refusal(404, "no_such_file", f"The link opens no file {name!r:.80}.", remedy)
    headers = _HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(files[name], media_type="application/octet-stream", headers=headers)


def _shared(secret: str, service: Service) -> tuple[Job, Report]:
    job = service.store.shared(secret) if re.fullmatch("[0-9a-f]{48}", secret) else None
    if not (job and job.report):
        message = "This link opens nothing. It may have been ended, or its job deleted."
        raise Refusal(404, "no_such_share", message, "Ask its sender for a new one.")
    return job, masked_report(job.report.model_copy(update={"picture": None}))


def _files(job: Job, report: Report, service: Service) -> dict[str, bytes]:
    files = {REPORT_JSON: f"{report.model_dump_json(indent=2)}\n".encode()}
    if REPORT_MARKDOWN in job.files:
        markdown = (service.folders.results(job) / REPORT_MARKDOWN).read_text("utf-8", "replace")
        files[REPORT_MARKDOWN] = masked(markdown).encode()
    test = service.folders.results(job) / TEST_FILE
    is_short = TEST_FILE in job.files and test.stat().st_size <= MAX_TEST_BYTES
    if is_short and not _EMBEDS.search(text := test.read_bytes()):
        files[TEST_FILE] = masked_file(text)
    return files
