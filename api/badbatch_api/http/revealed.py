"""Decides what a shared link reveals of a job. Its owner's preview comes from here too.

It gives out nothing of the upload: no minimal.pt, no picture, and no test with the model's code.
What it gives is masked again, since an earlier release may have written it.
"""

import re
from dataclasses import dataclass

from fastapi import Response

from badbatch.contract.report import Report, masked_report
from badbatch.output.results.files import (
    COPY_OF,
    MINIMAL_BUNDLE,
    REPORT_JSON,
    REPORT_MARKDOWN,
    TEST_FILE,
)
from badbatch.secrets.literals import masked_file
from badbatch.secrets.patterns import masked
from badbatch_api.http.downloads import attachment
from badbatch_api.http.errors import Refusal
from badbatch_api.http.views import SharedView
from badbatch_api.store.files import FileStore
from badbatch_api.store.job import Job

MAX_TEST_BYTES = 1 << 16
UPLOADS = "the files that were uploaded"
_EMBEDS = re.compile(rf"^((PACKED|SOURCES|SCRIPT) = |{COPY_OF})".encode(), re.MULTILINE)
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "none",
}


@dataclass(frozen=True)
class Revealed:
    job: Job
    report: Report
    files: dict[str, bytes]

    @classmethod
    def of(cls, job: Job, file_store: FileStore) -> "Revealed":
        assert job.report
        report = masked_report(job.report.model_copy(update={"picture": None}))
        files = {REPORT_JSON: f"{report.model_dump_json(indent=2)}\n".encode()}
        stored = file_store.of_job(job.id)
        if markdown := stored.get(job.result_path(REPORT_MARKDOWN)):
            files[REPORT_MARKDOWN] = masked(markdown.read().decode(errors="replace")).encode()
        test = stored.get(job.result_path(TEST_FILE))
        if test and test.size <= MAX_TEST_BYTES and not _EMBEDS.search(text := test.read()):
            files[TEST_FILE] = masked_file(text)
        return cls(job, report, files)

    def summary(self, url: str) -> Response:
        """Answers with the result, whose files are under `url`."""
        shown = SharedView(
            name=self.job.submission.name,
            status=self.job.status,
            report=self.report,
            files={name: f"{url}/files/{name}" for name in self.files},
            left_out=self._left_out(),
        )
        return Response(shown.model_dump_json(), media_type="application/json", headers=_HEADERS)

    def file(self, name: str) -> Response:
        if name not in self.files:
            remedy = "The result's `files` lists what it has."
            raise Refusal.of("no_such_file", f"The link opens no file {name!r:.80}.", remedy)
        headers = _HEADERS | attachment(name)
        return Response(self.files[name], media_type="application/octet-stream", headers=headers)

    def _left_out(self) -> list[str]:
        withheld = {*self.job.files} - {*self.files}
        applies = {
            UPLOADS: True,
            MINIMAL_BUNDLE: MINIMAL_BUNDLE in withheld,
            "the pytest file, which holds the model or its code": TEST_FILE in withheld,
            "the image of the batch": bool(self.job.report and self.job.report.picture),
        }
        return [what for what, is_left_out in applies.items() if is_left_out]
