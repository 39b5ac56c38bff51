"""Lays out the jobs' files in the data folder. No path is made from a request's text.

incoming/ID         an empty file, there from an upload's start until its job is stored
jobs/ID/parts/      the upload
jobs/ID/LEASE/      one attempt's results, so a stale worker cannot overwrite another's
"""

import contextlib
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from badbatch_api.store.job import Job

ARCHIVE = "reproducer.zip"


class Folders:
    def __init__(self, data: Path) -> None:
        self._incoming, self._jobs = data / "incoming", data / "jobs"
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._incoming.mkdir(exist_ok=True)
        self._jobs.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def incoming(self, job_id: str) -> Iterator[Path]:
        """Yields a folder for a new job's parts, and removes it if the block raises."""
        mark, parts = self._incoming / job_id, self._jobs / job_id / "parts"
        try:
            mark.touch()
            parts.mkdir(parents=True)
            yield parts
        except BaseException:
            self.remove(job_id)
            raise
        finally:
            mark.unlink(missing_ok=True)

    def recover(self, is_stored: Callable[[str], bool]) -> None:
        """Removes the uploads that a crash cut short."""
        for mark in self._incoming.iterdir():
            if not is_stored(mark.name):
                self.remove(mark.name)
            mark.unlink()

    def parts(self, job: Job) -> Path:
        return self._jobs / job.id / "parts"

    def results(self, job: Job) -> Path:
        assert job.lease
        return self._jobs / job.id / job.lease

    def archive(self, job: Job) -> Path:
        """Returns a zip of the result files, made at first use. It is not compressed."""
        path = self.results(job) / ARCHIVE
        if not path.exists():
            with atomic_write(path) as draft, zipfile.ZipFile(draft, "w") as archive:
                for name in job.files:
                    archive.write(path.with_name(name), name)
        return path

    def remove(self, job_id: str) -> None:
        shutil.rmtree(self._jobs / job_id, ignore_errors=True)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds."""
    draft = path.with_name(f"{secrets.token_hex(8)}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
