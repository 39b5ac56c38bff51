"""The model of a stored job, with its statuses and its id."""

import secrets
import time
from enum import Enum

from pydantic import BaseModel, ConfigDict

from badbatch.client.remote.problem import Problem
from badbatch.contract.report import Progress, Report
from badbatch_api.protocol import Submission


class Status(str, Enum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"  # it has a report, though the failure may not have reproduced
    FAILED = "failed"  # it has an error
    CANCELLED = "cancelled"  # it has a report if it had come that far

    @property
    def ended(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)


class Job(BaseModel):
    """A row of `jobs`, less the columns that only queries read. Times are seconds since 1970."""

    model_config = ConfigDict(frozen=True)

    id: str
    owner: str
    status: Status
    submission: Submission
    cancel_requested: bool
    attempts: int  # claims, not counting those that a stopping worker released
    lease: str | None  # kept once the job has ended, to say whose files are the result
    lease_expires_at: float | None
    progress: Progress | None
    report: Report | None
    error: Problem | None
    files: tuple[str, ...]
    share: str | None  # the secret of its link
    created_at: float
    started_at: float | None
    ended_at: float | None

    def result_path(self, name: str) -> str:
        """Each attempt has paths of its own, so a stale worker cannot overwrite another's."""
        return f"{self.lease}/{name}"


def part_path(part: str) -> str:
    """Returns the path, among a job's files, of one of its submission's paths."""
    return f"parts/{part}"


def new_job_id() -> str:
    """Returns a new id. Ids sort by age, so an id is also a cursor into the list of jobs."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"
