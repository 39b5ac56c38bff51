"""Where a job's files lie. Paths are made from stored jobs, never from a request's text.

incoming/ID/        an upload that is still arriving
jobs/ID/parts/      the same files once they are whole: moved, not copied
jobs/ID/LEASE/      one attempt's results, so a stale worker cannot overwrite another's
"""

import contextlib
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from badbatch_api.store.job import Job

ARCHIVE = "reproducer.zip"


class Folders:
    def __init__(self, data: Path) -> None:
        self._incoming, self._jobs = data / "incoming", data / "jobs"
        shutil.rmtree(self._incoming, ignore_errors=True)  # what a crash cut short
        self._incoming.mkdir(exist_ok=True)
        self._jobs.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def incoming(self, job_id: str) -> Iterator[Path]:
        """A folder for a new job's parts. Unless the block succeeds, nothing of the job remains."""
        parts = self._incoming / job_id / "parts"
        try:
            parts.mkdir(parents=True)
            yield parts
        except BaseException:
            shutil.rmtree(parts.parent, ignore_errors=True)
            self.remove(job_id)
            raise

    def accept(self, job_id: str) -> None:
        (self._incoming / job_id).rename(self._jobs / job_id)

    def parts(self, job: Job) -> Path:
        return self._jobs / job.id / "parts"

    def results(self, job: Job) -> Path:
        assert job.lease
        return self._jobs / job.id / job.lease

    def archive(self, job: Job) -> Path:
        """A zip of the result files, made when first asked for. Weights do not compress."""
        path = self.results(job) / ARCHIVE
        if not path.exists():
            with whole_or_absent(path) as draft, zipfile.ZipFile(draft, "w") as archive:
                for name in job.files:
                    archive.write(path.with_name(name), name)
        return path

    def remove(self, job_id: str) -> None:
        shutil.rmtree(self._jobs / job_id, ignore_errors=True)


@contextlib.contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` if the block succeeds."""
    draft = path.with_name(f"{secrets.token_hex(8)}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
