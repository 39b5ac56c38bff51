"""Lays out the jobs' files in the data folder. No path is made from a request's text.

incoming/ID         an empty file, there from an upload's start until its job is stored
jobs/ID/parts/      the upload
uploads/OWNER/SHA   another name of a large part. Its other links are the jobs that share it
jobs/ID/LEASE/      one attempt's results, so a stale worker cannot overwrite another's
"""

import contextlib
import hashlib
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from badbatch_api.store.job import Job

LEAST_SHARED_BYTES = 1 << 20


class Folders:
    def __init__(self, data: Path) -> None:
        self._incoming, self._jobs = data / "incoming", data / "jobs"
        self._uploads, self._linking = data / "uploads", threading.Lock()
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
        self._drop_unused()

    def parts(self, job: Job) -> Path:
        return self._jobs / job.id / "parts"

    def results(self, job: Job) -> Path:
        assert job.lease
        return self._jobs / job.id / job.lease

    def keep(self, parts: Path, owner: str, digests: Mapping[str, str]) -> None:
        """Makes new parts durable. One that the owner has sent before becomes a link to that."""
        # Never another owner's: the room or the time that it saved would show what they have.
        known = self._uploads / hashlib.sha256(owner.encode()).hexdigest()[:32]
        for name, digest in digests.items():
            _flush(part := parts / name)
            if part.stat().st_size >= LEAST_SHARED_BYTES:
                with self._linking, contextlib.suppress(OSError):  # not every disk has links
                    _link_both_ways(part, known / digest)
        for folder in {*(x.parent for x in parts.rglob("*")), parts.parent, self._jobs}:
            _flush(folder)

    def keep_results(self, job: Job, names: Iterable[str]) -> None:
        """Makes result files durable, before the database says that the job has them."""
        results = self.results(job)
        with contextlib.suppress(FileNotFoundError):  # the job was deleted meanwhile
            for each in (*(results / name for name in names), results, results.parent):
                _flush(each)

    def remove(self, job_id: str) -> None:
        shutil.rmtree(self._jobs / job_id, ignore_errors=True)
        self._drop_unused()

    def _drop_unused(self) -> None:
        with self._linking:
            for each in self._uploads.glob("*/*"):
                if each.stat().st_nlink == 1:
                    each.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        _flush(target)


def _link_both_ways(part: Path, known: Path) -> None:
    if known.exists():
        with atomic_write(part) as draft:
            os.link(known, draft)
    else:
        known.parent.mkdir(parents=True, exist_ok=True)
        os.link(part, known)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds."""
    draft = path.with_name(f"{secrets.token_hex(8)}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
