"""`JobStore`: reads jobs from the database, and makes every change of a job's status.

    queued --claim--> running --end--> done, failed or cancelled
    queued <--release, expire, abandon-- running
    queued --cancel--> cancelled

Each transition is a single UPDATE whose WHERE clause is its precondition. That makes it atomic on
any database, with no lock held between statements. It returns None if the precondition fails.
"""

import json
import re
import secrets
import time
from collections.abc import Callable, Collection, Sequence

import sqlalchemy as sa

from badbatch.client.remote.problem import Problem
from badbatch.contract.report import Progress, Report
from badbatch_api.protocol import Candidate, Submission
from badbatch_api.store.database import exclusively
from badbatch_api.store.erasing import note_deletion
from badbatch_api.store.files import Draft
from badbatch_api.store.holds import Condition, release
from badbatch_api.store.job import Job, Status, new_job_id
from badbatch_api.store.tables import jobs

MAX_BEST_BYTES = 1 << 18  # a larger candidate is not stored, and a retry starts from an older one
FINGERPRINT = "^[0-9A-Za-z_-]{1,64}$"
MAX_ATTEMPTS = 3  # a job that kills its worker must not do so for ever
DELETES_PER_SWEEP = 100
WORKER_LOST = Problem(
    code="worker_lost",
    message=f"The worker, or its process for this job, vanished {MAX_ATTEMPTS} times.",
    remedy="Check that its host has the memory for this bundle, and read the worker's log.",
)

_QUEUED = jobs.c.status == Status.QUEUED.value
_RUNNING = jobs.c.status == Status.RUNNING.value
_FIELDS = [jobs.c[name] for name in Job.model_fields]
_JOBS = sa.select(*_FIELDS)
# Built once: building a statement takes longer than running it, and every poll runs this one.
_POLL = _JOBS.where(jobs.c.id == sa.bindparam("id"), jobs.c.owner == sa.bindparam("owner"))


class QueueFull(Exception):
    """The owner has as many queued jobs as one may."""


class JobStore:
    def __init__(
        self, database: sa.Engine, lease_seconds: float, clock: Callable[[], float] = time.time
    ) -> None:
        self._database, self._lease_seconds, self._now = database, lease_seconds, clock

    def repeated(self, owner: str, key: str | None, max_queued: int) -> Job | None:
        """Finds the job that has this idempotency key. With none, it may raise `QueueFull`."""
        with self._database.connect() as connection:
            return _repeated(connection, owner, key, max_queued)

    def add(
        self, owner: str, key: str | None, max_queued: int, submission: Submission, files: Draft
    ) -> tuple[Job, bool]:
        """Adds a job unless `repeated` finds one. Returns the job, and whether it is new."""
        insert = jobs.insert().values(
            id=new_job_id(),
            owner=owner,
            status=Status.QUEUED.value,
            submission=submission.model_dump(mode="json"),
            idempotency_key=key,
            created_at=self._now(),
        )
        with exclusively(self._database) as connection:
            if earlier := _repeated(connection, owner, key, max_queued):
                return earlier, False
            (job,) = _run(connection, insert.returning(*_FIELDS))
            files.give(connection, job.id)
        return job, True

    def get(self, job_id: str, owner: str) -> Job | None:
        return _only(self._fetch(_POLL, id=job_id, owner=owner))

    def best(self, job_id: str) -> Candidate | None:
        query = sa.select(jobs.c.best).where(jobs.c.id == job_id)
        with self._database.connect() as connection:
            best: Candidate | None = connection.scalar(query)
        return best

    def leased(self, job_id: str, lease: str) -> Job | None:
        return _only(self._fetch(_JOBS.where(_held(job_id, lease))))

    def shared(self, secret: str) -> Job | None:
        return _only(self._fetch(_JOBS.where(jobs.c.share == secret)))

    def page(
        self, owner: str, limit: int, before: str | None = None, fingerprint: str | None = None
    ) -> list[Job]:
        """Returns an owner's jobs, newest first, that are older than the job `before`."""
        query = _JOBS.where(jobs.c.owner == owner).order_by(jobs.c.id.desc()).limit(limit)
        query = query.where(jobs.c.fingerprint == fingerprint) if fingerprint else query
        return self._fetch(query.where(jobs.c.id < before) if before else query)

    def queued(self) -> list[Job]:
        return self._fetch(_JOBS.where(_QUEUED).order_by(jobs.c.id))

    def existing(self, ids: Collection[str]) -> dict[str, Status]:
        """Returns the status of each of these jobs that has not been deleted."""
        query = sa.select(jobs.c.id, jobs.c.status).where(jobs.c.id.in_(ids))
        with self._database.connect() as connection:
            return {job_id: Status(status) for job_id, status in connection.execute(query)}

    def repeats(self, owner: str, fingerprints: Collection[str]) -> dict[str, int]:
        """Counts an owner's jobs that have each of these fingerprints."""
        query = sa.select(jobs.c.fingerprint, sa.func.count()).group_by(jobs.c.fingerprint)
        query = query.where(jobs.c.owner == owner, jobs.c.fingerprint.in_(fingerprints))
        with self._database.connect() as connection:
            return dict(connection.execute(query).tuples().all())

    def counts(self) -> dict[Status, int]:
        query = sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status)
        with self._database.connect() as connection:
            found = {Status(status): count for status, count in connection.execute(query)}
        return dict.fromkeys(Status, 0) | found

    def claim(self, job_id: str) -> Job | None:
        claimed = self._update(
            (jobs.c.id == job_id) & _QUEUED,
            status=Status.RUNNING.value,
            attempts=jobs.c.attempts + 1,
            lease=secrets.token_hex(16),
            lease_expires_at=self._now() + self._lease_seconds,
            started_at=self._now(),
        )
        return _only(claimed)

    def renew(self, job_id: str, lease: str, progress: Progress | None) -> Job | None:
        best = progress.best if progress else None
        worth_keeping = best is not None and len(json.dumps(best)) <= MAX_BEST_BYTES
        renewed = self._update(
            _held(job_id, lease),
            lease_expires_at=self._now() + self._lease_seconds,
            progress=progress and progress.model_dump(mode="json", exclude={"best"}),
            **({"best": best} if worth_keeping else {}),
        )
        return _only(renewed)

    def attach(self, job_id: str, lease: str, files: Draft) -> Job | None:
        """Gives result files to a job, if the lease still holds."""
        with exclusively(self._database) as connection:
            if job := _only(_run(connection, _JOBS.where(_held(job_id, lease)))):
                files.give(connection, job.id)
        return job

    def end(
        self, job_id: str, lease: str, result: Report | Problem, files: Sequence[str] = ()
    ) -> Job | None:
        return _only(self._end(_held(job_id, lease), result, files))

    def release(self, job_id: str, lease: str) -> Job | None:
        """Queues a job again because its worker is shutting down. The attempt does not count."""
        return _only(self._requeue(_held(job_id, lease), attempts=jobs.c.attempts - 1))

    def expire(self) -> list[Job]:
        """Queues again each job whose lease has run out, or fails it after its last attempt."""
        return self._retry(_RUNNING & (jobs.c.lease_expires_at < self._now()))

    def abandon(self, job_id: str, lease: str) -> Job | None:
        """Does the same at once, for a job whose worker has lost its engine or its folder."""
        return _only(self._retry(_held(job_id, lease)))

    def share(self, job_id: str, owner: str, is_shared: bool) -> Job | None:
        """Gives a job a link unless it has one, or ends its link."""
        secret = sa.func.coalesce(jobs.c.share, secrets.token_hex(24)) if is_shared else None
        return _only(self._update(_owned(job_id, owner), share=secret))

    def cancel(self, job_id: str, owner: str) -> Job | None:
        """Ends a queued job. A running one ends when its worker has uploaded the best so far."""
        asked = self._update(
            _owned(job_id, owner) & (_QUEUED | _RUNNING),
            cancel_requested=True,
            status=sa.case((_QUEUED, Status.CANCELLED.value), else_=jobs.c.status),
            ended_at=sa.case((_QUEUED, self._now())),
        )
        return _only(asked)

    def delete(self, job_id: str, owner: str) -> Job | None:
        return _only(self._delete(_owned(job_id, owner)))

    def delete_ended(self, seconds_ago: float) -> list[Job]:
        """Deletes some of the jobs that ended that long ago. The next call takes more."""
        old = sa.select(jobs.c.id).where(jobs.c.ended_at < self._now() - seconds_ago)
        return self._delete(jobs.c.id.in_(old.limit(DELETES_PER_SWEEP)))

    def _delete(self, where: Condition) -> list[Job]:
        with exclusively(self._database) as connection:
            if deleted := _run(connection, jobs.delete().where(where).returning(*_FIELDS)):
                release(connection, [job.id for job in deleted])
                note_deletion(connection)
        return deleted

    def _retry(self, lost: Condition) -> list[Job]:
        failed = self._end(lost & (jobs.c.attempts >= MAX_ATTEMPTS), WORKER_LOST)
        return failed + self._requeue(lost)

    def _end(
        self, where: Condition, result: Report | Problem, files: Sequence[str] = ()
    ) -> list[Job]:
        reported = isinstance(result, Report)
        fingerprint = result.fingerprint or "" if isinstance(result, Report) else ""
        return self._update(
            where,
            fingerprint=fingerprint if re.fullmatch(FINGERPRINT, fingerprint) else None,
            status=_unless_cancelled(Status.DONE if reported else Status.FAILED),
            files=list(files),
            best=None,
            lease_expires_at=None,
            ended_at=self._now(),
            **{"report" if reported else "error": result.model_dump(mode="json")},
        )

    def _requeue(self, where: Condition, **values: object) -> list[Job]:
        return self._update(
            where,
            status=_unless_cancelled(Status.QUEUED),
            lease=None,
            lease_expires_at=None,
            progress=None,
            ended_at=sa.case((jobs.c.cancel_requested, self._now())),
            **values,
        )

    def _update(self, where: Condition, **values: object) -> list[Job]:
        return self._fetch(jobs.update().where(where).values(values).returning(*_FIELDS))

    def _fetch(self, statement: sa.Executable, **parameters: str) -> list[Job]:
        with self._database.begin() as connection:
            return _run(connection, statement, **parameters)


def _run(connection: sa.Connection, statement: sa.Executable, **parameters: str) -> list[Job]:
    rows = connection.execute(statement, parameters).mappings().all()
    return [Job.model_validate(dict(row)) for row in rows]


def _repeated(connection: sa.Connection, owner: str, key: str | None, most: int) -> Job | None:
    own = jobs.c.owner == owner
    if key and (earlier := _run(connection, _JOBS.where(own, jobs.c.idempotency_key == key))):
        return earlier[0]
    if connection.execute(sa.select(sa.func.count()).where(own, _QUEUED)).scalar_one() >= most:
        raise QueueFull
    return None


def _owned(job_id: str, owner: str) -> Condition:
    return (jobs.c.id == job_id) & (jobs.c.owner == owner)


def _held(job_id: str, lease: str) -> Condition:
    # A lease that has run out is still good until `expire` takes the job back.
    return (jobs.c.id == job_id) & (jobs.c.lease == lease) & _RUNNING


def _unless_cancelled(status: Status) -> sa.ColumnElement[str]:
    return sa.case((jobs.c.cancel_requested, Status.CANCELLED.value), else_=status.value)


def _only(found: list[Job]) -> Job | None:
    return found[0] if found else None
