"""The JSON messages that the API and its workers exchange over the `/internal` routes."""

import json
from pathlib import PurePosixPath
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from badbatch.client.remote.problem import Problem
from badbatch.contract.options import Options
from badbatch.contract.report import Progress, Report

LEASE_HEADER = "Badbatch-Lease"
MAX_KEPT_FILES = 100
MAX_NAME_BYTES = 200  # of an uploaded file, which a worker stores under that name

Queue = Literal["cpu", "cuda"]
QUEUES: tuple[Queue, ...] = ("cpu", "cuda")
FileRole = Literal["bundle", "code", "model", "state", "log"]
Candidate = dict[str, list[tuple[int, int]]]  # as in `Progress.best`


def queue_of(device: str) -> Queue:
    return "cuda" if device.startswith("cuda") else "cpu"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Submission(Message):
    """An uploaded job's options and files. The files have relative paths that the API chose."""

    name: str
    """The bundle's file name as it was sent. For display only."""
    bundle: str
    code: tuple[str, ...] = ()
    model: str | None = None
    state: str | None = None
    log: str | None = None
    factory: str | None = None
    given_names: dict[str, str] = Field(default_factory=dict)
    """The name under which each path was sent. For display only."""
    options_json: str = "{}"
    """Kept as text: `model_kwargs` may hold what strict JSON cannot, such as Infinity."""

    @property
    def options(self) -> Options:
        return Options(**json.loads(self.options_json))

    @property
    def texts(self) -> dict[str, list[str]]:
        """The text parts that give these options and this factory, less any that is a default."""
        defaults, texts = {*Options().to_texts()}, {"model": [self.factory]} if self.factory else {}
        for name, text in (each for each in self.options.to_texts() if each not in defaults):
            texts.setdefault(name, []).append(text)
        return texts

    @property
    def roles(self) -> dict[str, FileRole]:
        """The role of each path."""
        given: list[tuple[str | None, FileRole]] = [(self.bundle, "bundle")]
        given += [(path, "code") for path in self.code]
        given += [(self.model, "model"), (self.state, "state"), (self.log, "log")]
        return {path: role for path, role in given if path}

    def name_of(self, path: str) -> str:
        """Returns the name by which the user knows a file."""
        sent_as = self.name if path == self.bundle else self.given_names.get(path)
        return sent_as or PurePosixPath(path).name


class WorkerInfo(Message):
    """A worker's id, device and sandbox. It is sent with each claim."""

    id: str = Field(pattern=r"^[\w.-]{1,100}$")
    device: str = Field(pattern=r"^(cpu|cuda:\d{1,4})$")
    confined: bool
    holding: tuple[str, ...] = ()
    """The sandbox's layers that passed the worker's test."""
    missing: tuple[str, ...] = ()


class CheckIn(WorkerInfo):
    """Says that a worker is alive."""

    keeps: tuple[str, ...] = Field((), max_length=MAX_KEPT_FILES)
    """The jobs of which it keeps a file."""


class CheckInReply(Message):
    """The answer to a check-in."""

    again_in: float
    """Seconds until the worker should check in again."""
    deleted: tuple[str, ...]
    """The jobs among `keeps` whose files it must now delete."""


class PartInfo(Message):
    """One uploaded file of a claimed job."""

    size: int
    identity: str = Field(pattern="^[0-9a-f]{64}$")
    """Equal for two files only if they have the same owner and the same bytes."""


class ClaimReply(Message):
    """The answer to a claim. Every later call about the job must send the lease."""

    lease: str
    submission: Submission
    parts: dict[str, PartInfo]
    """By the submission's paths."""
    resume: Candidate | None = None
    """The smallest failing batch that an earlier attempt found."""


class Heartbeat(Message):
    """Renews a job's lease, and carries its progress."""

    progress: Progress | None = None


class HeartbeatReply(Message):
    """The answer to a heartbeat."""

    cancel: bool


class JobResult(Message):
    """A job's report or error. The worker sends it after the result files, and it ends the job."""

    result: Report | Problem
