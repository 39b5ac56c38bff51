"""The `/shared` routes, which open one result to whoever has its link. They need no token."""

import re
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from badbatch.output.results.files import REPORT_MARKDOWN
from badbatch_api.http import page
from badbatch_api.http.auth import CurrentService
from badbatch_api.http.errors import Refusal
from badbatch_api.http.examples import SECRET
from badbatch_api.http.revealed import Revealed
from badbatch_api.http.views import SHARED, SharedView
from badbatch_api.service import Service

Secret = Annotated[str, Path(description="The end of the link.", examples=[SECRET])]
FileName = Annotated[str, Path(description="A key of its `files`.", examples=[REPORT_MARKDOWN])]

router = APIRouter(prefix=SHARED, tags=["shared results"])


@router.get("/{secret}", response_model=SharedView)
def get_shared(secret: Secret, request: Request, service: CurrentService) -> Response:
    """A shared result. A browser gets the page that shows it."""
    if "text/html" in request.headers.get("accept", ""):
        return page.file("index.html")
    return _revealed(secret, service).summary(f"{SHARED}/{secret}")


@router.get("/{secret}/files/{name}", response_class=Response)
def download_shared(secret: Secret, name: FileName, service: CurrentService) -> Response:
    """One of a shared result's files."""
    return _revealed(secret, service).file(name)


def _revealed(secret: str, service: Service) -> Revealed:
    job = service.store.shared(secret) if re.fullmatch("[0-9a-f]{48}", secret) else None
    if not (job and job.report):
        message = "This link opens nothing. It may have been ended, or its job deleted."
        raise Refusal.of("no_such_share", message)
    return Revealed.of(job, service.files)
