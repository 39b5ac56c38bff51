"""Stage 7: writes the result files. The pytest file is run before it is handed out."""

import os
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from badbatch.bundle import mapping
from badbatch.bundle.record import add_entry
from badbatch.contract.errors import FileChanged
from badbatch.contract.failure import Kind
from badbatch.contract.report import Report, masked_report
from badbatch.engine.audit.stage import Audited
from badbatch.engine.deadline import Deadline
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.drafts import Drafts, TestDraft
from badbatch.engine.load import Job
from badbatch.engine.reporting import Analysis, report_of
from badbatch.engine.result_files import write_minimal, write_reports
from badbatch.engine.sanitizer import sanitized
from badbatch.engine.shareable import shareable
from badbatch.engine.tester import Results, Tester
from badbatch.output.pytest_file.expectation import Expectation
from badbatch.output.pytest_file.model_test import REPLAY
from badbatch.output.pytest_file.writer import MODEL_TEST, OPERATOR_TEST
from badbatch.output.results.files import MINIMAL_BUNDLE, TEST_FILE
from badbatch.search.search import Stopped, stop_if
from badbatch.secrets.literals import masked_source
from badbatch.secrets.patterns import masked_fields

LARGE_BYTES = 512 << 20
_MASKED = "The bundle holds what looks like a secret. The result files have stars in its place."
_NEEDS_MINIMAL = (
    "The pytest file does not hold this model, so `test_model` needs minimal.pt beside it. "
    "From a service, download reproducer.zip, which holds both."
)


def write(
    analysis: Analysis, tester: Tester, scratch: Path, deadline: Deadline, started: float
) -> Report:
    """Writes the files, and returns the report. The job began at `started`, by `time.monotonic`."""
    job, report = analysis.job, masked_report(report_of(analysis), analysis.job.secrets)
    out = Path(job.request.out)
    if isinstance(analysis.result, Audited):
        diagnosis = analysis.result.diagnosis
        report = report.model_copy(update={"test_expects": job.request.options.expect})
        trying = _Trying(job, diagnosis, tester, scratch, deadline)
        try:
            with job.files.being_mapped():
                shared = shareable(job, diagnosis, diagnosis.zeroed)
                chosen, problem = trying.first_good(Drafts(analysis, diagnosis, shared, report))
        except FileChanged:
            if trying.has_minimal:  # it may hold a mixture of two checkpoints
                (out / MINIMAL_BUNDLE).unlink()
            raise
        (out / TEST_FILE).write_text(chosen.text, encoding="utf-8")
        notes = [shared.is_masked and _MASKED, chosen.reads_minimal and _NEEDS_MINIMAL, problem]
        tested = {
            "test_verified": not problem,
            "sanitizer": trying.sanitized() if _may_be_illegal(diagnosis, job) else None,
            "test_builds": chosen.builds and masked_source(chosen.builds.shown, job.secrets),
            "operators": [*chosen.listing.lines] if chosen.listing else [],
            "test_needs_minimal": chosen.reads_minimal,
            "notes": [*report.notes, *filter(None, notes)],
        }
        report = report.model_copy(update=masked_fields(tested, job.secrets))
    report = report.model_copy(update={"seconds": round(time.monotonic() - started, 3)})
    write_reports(report, out)
    return report


@dataclass
class _Trying:
    """Runs drafts of the pytest file, and writes minimal.pt meanwhile."""

    job: Job
    diagnosis: Diagnosis
    tester: Tester
    scratch: Path
    deadline: Deadline
    has_minimal: bool = False
    latest: Path | None = None  # the file that ran last, with all that it needs beside it

    def first_good(self, drafts: Drafts) -> tuple[TestDraft, str | None]:
        """Returns the first that does as expected. If none does, the very first, and why."""
        failed: list[tuple[TestDraft, str]] = []
        for listing in (self.diagnosis.described.listing, None):
            for draft in drafts.with_listing(listing):
                try:
                    results = self._run(draft)
                except Stopped:
                    return draft, "The job was stopped before the pytest file had run."
                if set(results.statuses.values()) == {"SKIPPED"}:
                    return draft, "The pytest file skips here; `pytest -rs` prints what it needs."
                if _is_as_expected(results, drafts.expectation):
                    return draft, None
                failed.append((draft, results.last_words()))
                if results.statuses.get(OPERATOR_TEST, "PASSED") != "PASSED":
                    break  # and go on without that test
            else:
                break
        draft, complaint = failed[0]
        return draft, f"The pytest file did not do as expected here: {complaint}"

    def sanitized(self) -> str | None:
        if self.latest is None or self.deadline.all_is_over():
            return None
        return sanitized(self.latest, self.job.device.visible)

    def _run(self, draft: TestDraft) -> Results:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        minimal = Path(self.job.request.out, MINIMAL_BUNDLE)
        self.latest = folder / TEST_FILE
        self.latest.write_text(draft.text, encoding="utf-8")
        # Both touch every weight, so for a large model one waits for the other.
        starts_first = not draft.reads_minimal and self.job.weight_bytes < LARGE_BYTES
        if starts_first:
            self.tester.start(folder, self.job.device.visible)
        if not self.has_minimal:
            write_minimal(self.job, self.diagnosis)
            self.has_minimal = True
            if self.job.weight_bytes >= LARGE_BYTES:
                mapping.release()
        if draft.replay:
            add_entry(minimal, REPLAY, draft.replay)
        if draft.reads_minimal:
            _link(minimal, folder / MINIMAL_BUNDLE)
        if not starts_first:
            self.tester.start(folder, self.job.device.visible)
        return self.tester.results(lambda: stop_if(self.deadline.all_is_over()))


def _may_be_illegal(diagnosis: Diagnosis, job: Job) -> bool:
    """Returns whether the failure is an illegal access on a GPU, or breaks an unchecked rule."""
    target = diagnosis.shrunk.target
    is_unchecked = target.traced and not target.traced.violation.cuda_text
    is_illegal = is_unchecked or target.failure.kind == Kind.ILLEGAL_MEMORY_ACCESS
    return job.device.type == "cuda" and bool(is_illegal)


def _is_as_expected(results: Results, expect: Expectation) -> bool:
    wanted = {OPERATOR_TEST: "PASSED", MODEL_TEST: "FAILED" if expect.fixed else "PASSED"}
    agrees = all(status == wanted[name] for name, status in results.statuses.items())
    is_same_error = not expect.fixed or re.search(expect.pattern, results.output) is not None
    return agrees and MODEL_TEST in results.statuses and is_same_error


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        target.symlink_to(source)  # another file system; a copy could be gigabytes
