"""Puts together what a log says: the error, its meaning, the bystanders and the next command."""

from collections.abc import Iterator
from dataclasses import dataclass

from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.cuda.explaining.known_rules import refused_on_cpu
from badbatch.cuda.explaining.meanings import Row, meanings
from badbatch.cuda.log import Log, users_frame

_RUN = "badbatch run SCRIPT [ARGS...]"


@dataclass(frozen=True)
class Line:
    label: str
    text: str


@dataclass(frozen=True)
class Explanation:
    """What `badbatch explain --json` prints."""

    error: str
    kind: str | None  # as in a report; None if it is no error of the device that is known
    rank: int | None  # whose output holds the error
    lines: list[Line]
    command: str  # to run next
    purpose: str  # of that command

    def rows(self) -> list[Row]:
        lines = ((each.label, each.text) for each in self.lines)
        return [("Error", self.error), *lines, ("Next", self.command), ("", self.purpose)]


def explain(log: Log) -> Explanation:
    """Says what the log's error means. Raises `BadInput` if it shows none."""
    if not (log.errors or log.is_of_device or log.not_finite or log.forward_frames):
        raise BadInput(
            "no_error",
            "The log shows no error.",
            "Asserts go to standard error, so keep that too: `python train.py > error.log 2>&1`.",
        )
    error = log.first_error or _without_exception(log)
    kind = Kind.DEVICE_ASSERT if log.asserts else error_texts.kind_of(error)
    kind = Kind.ILLEGAL_MEMORY_ACCESS if log.access else kind
    rows = (*meanings(log), *_earlier(log), *_rank(log), *_bystanders(log))
    return Explanation(error, kind, log.rank, [Line(*row) for row in rows], *_next(log))


def _without_exception(log: Log) -> str:
    if log.access:
        return f"an invalid {log.access.what}"
    return "a kernel's assert failed" if log.asserts else log.not_finite or "an error in backward"


def _earlier(log: Log) -> Iterator[Row]:
    if log.forward_frames:
        frame = users_frame(log.forward_frames)
        code = f": {frame.code}" if frame.code else "."
        yield "Forward", f"{frame.place} is the guilty line, as anomaly mode recorded it{code}"
    if log.not_finite and (log.errors or log.asserts) and log.not_finite not in str(log.errors):
        yield (
            "Also",
            f"A loss or a gradient was not finite, which may be the cause: {log.not_finite}",
        )


def _rank(log: Log) -> Iterator[Row]:
    who = "This rank" if log.rank is None else f"Rank {log.rank}"
    if log.timed_out and not log.is_of_device:
        yield "Rank", f"{who} only waited. Read the log of a rank that reports no such timeout."
    elif log.by_nccl and not log.asserts:
        text = f"{who} met the error on its own GPU, and NCCL only noticed it. Read what that rank"
        yield "Rank", f"{text} printed before this. The other ranks only lose their peer."


def _bystanders(log: Log) -> Iterator[Row]:
    for status in log.statuses[:1]:
        asserted = log.asserts or Kind.DEVICE_ASSERT in log.kinds
        how = "is a bystander" if asserted else "may be a bystander"
        yield "Status", f"{status} {how}: the first library call after a failed kernel reports it."
    if not (place := log.users_line) or log.timed_out or log.forward_frames:
        return
    if log.statuses:
        how = "is likely" if log.asserts or log.kinds else "may be"
        yield "Traceback", f"{place} {how} a bystander, if the guilty kernel ran before it."
    elif not (log.asserts or log.comes_late):
        is_known = log.kinds or log.shows("CUDNN_STATUS_NOT_SUPPORTED")
        is_known = is_known or bool(refused_on_cpu(log.first_error or ""))
        said = "is the guilty line: this error is raised where it happens"
        yield "Traceback", f"{place} {said if is_known else 'is where it was raised'}."
    elif log.since >= (2, 0) and not log.warns_of_delay:
        # Since then the warning is left out only when launches block.
        yield "Traceback", f"{place} is likely the guilty line: the launches seem to have blocked."
    else:
        yield "Traceback", f"{place} may be a bystander: CUDA reports this at a later call."


def _next(log: Log) -> tuple[str, str]:
    has_ranks = log.by_nccl or log.rank is not None
    run = f"torchrun [OPTIONS] --no-python {_RUN}" if has_ranks else _RUN
    if log.bounds and log.bounds.goes_on:
        purpose = "makes that warning an error, so that the batch is caught and shrunk"
        return f"FBGEMM_TBE_BOUNDS_CHECK_MODE=0 {run}", purpose
    if log.timed_out and not log.is_of_device:
        return "badbatch explain OTHER_RANK.log", "explains why that rank fell behind, if it failed"
    if log.shows(error_texts.BAD_MEMORY):
        return "nvidia-smi -q -d ECC", "shows which GPU has the errors"
    if any(map(error_texts.is_of_setup, log.errors)):
        return "badbatch doctor", "checks the driver, the GPU and this build of PyTorch"
    if any("in DataLoader worker" in each for each in log.errors):
        return "badbatch scan SCRIPT [ARGS...]", "lists the samples that cannot be loaded"
    if Kind.ILLEGAL_MEMORY_ACCESS in log.kinds or (log.statuses and not log.asserts):
        purpose = "stops at the guilty kernel, catches its batch and shrinks it"
        return f"CUDA_LAUNCH_BLOCKING=1 {run}", purpose
    if log.is_of_device:
        return run, "catches the failing batch, shrinks it and names the value or the size"
    if refused_on_cpu(log.first_error or ""):
        return run, "catches the failing batch, and names the value and its sample"
    if log.not_finite or log.forward_frames:
        return run, "catches the first step that is not finite, and names where its NaN was made"
    return run, "catches the batch and shrinks it, if a batch is what causes this"
