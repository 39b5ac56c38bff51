"""What went wrong in a run, and whether two failures are the same."""

import re
from dataclasses import dataclass, field
from enum import Enum


class Kind(str, Enum):
    """The kinds of failure that badbatch knows. Each member equals its text in `report.json`."""

    # A value that breaks a rule of the guard.
    INDEX_OUT_OF_RANGE = "index_out_of_range"
    LABEL_OUT_OF_RANGE = "label_out_of_range"
    PROBABILITY_OUT_OF_RANGE = "probability_out_of_range"
    COUNT_OUT_OF_RANGE = "count_out_of_range"
    OFFSET_OUT_OF_RANGE = "offset_out_of_range"
    SUM_OUT_OF_RANGE = "sum_out_of_range"
    RATE_OUT_OF_RANGE = "rate_out_of_range"
    DEVIATION_OUT_OF_RANGE = "deviation_out_of_range"
    ASSERTION_FAILED = "assertion_failed"
    ARGUMENT_OUT_OF_RANGE = "argument_out_of_range"  # by a rule of the user's
    ACCESS_OUT_OF_BOUNDS = "access_out_of_bounds"  # of a Triton kernel, seen in its interpreter
    # A size that CUDA rejects and a CPU accepts.
    LAUNCH_LIMIT = "launch_limit"
    SIZE_LIMIT = "size_limit"
    ALIGNMENT_LIMIT = "alignment_limit"
    # An error that the device reports.
    DEVICE_ASSERT = "device_assert"
    ILLEGAL_MEMORY_ACCESS = "illegal_memory_access"
    LAUNCH_FAILURE = "launch_failure"
    OUT_OF_MEMORY = "out_of_memory"
    CUDA_ERROR = "cuda_error"  # any other, such as a status of cuBLAS
    # A first bad step.
    NOT_FINITE = "FloatingPointError"
    # A run that gave no answer.
    CRASH = "crash"
    HANG = "hang"
    INVALID_BATCH = "invalid_batch"  # its containers could not be put together after a cut

    __str__, __repr__ = str.__str__, str.__repr__

    @property
    def is_limit(self) -> bool:
        return self in (Kind.LAUNCH_LIMIT, Kind.SIZE_LIMIT, Kind.ALIGNMENT_LIMIT)

    @property
    def kills_context(self) -> bool:
        """Whether every later CUDA call of the process fails. CUDA reports these late."""
        return self in (Kind.DEVICE_ASSERT, Kind.ILLEGAL_MEMORY_ACCESS, Kind.LAUNCH_FAILURE)

    @property
    def is_survivable(self) -> bool:
        """Whether the process is known to be as good as new afterwards."""
        return self in (Kind.OUT_OF_MEMORY, Kind.LAUNCH_LIMIT, Kind.NOT_FINITE)


_KINDS = {kind.value: kind for kind in Kind}


@dataclass(frozen=True)
class Failure:
    """Where and how a run failed. Two are equal if all but their messages are.

    A message's wording changes as a batch shrinks, and two bugs can share one to the letter.
    """

    kind: str  # a `Kind`, or else the name of the exception
    op: str | None = None
    module: str | None = None  # the path within the model; "" for the root or the loss
    line: str | None = None  # the user's "file.py:31"
    message: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        # Python keeps the bytes of a file name that is not UTF-8 as surrogates, which JSON refuses.
        for name in ("line", "message"):
            if text := getattr(self, name):
                object.__setattr__(self, name, re.sub("[\ud800-\udfff]", "\ufffd", text))

    @property
    def kills_context(self) -> bool:
        return self.kind in _KINDS and _KINDS[self.kind].kills_context

    @property
    def is_survivable(self) -> bool:
        return self.kind in _KINDS and _KINDS[self.kind].is_survivable

    @property
    def place(self) -> str:
        """Such as "aten.embedding in words at model.py:31"."""
        module = f"in {layer_name(self.module)}" if self.module else ""
        line = f"at {self.line}" if self.line else ""
        is_result = self.kind == Kind.NOT_FINITE and not (self.op or self.line)
        what = "the step's loss and gradients" if is_result else self.op or self.kind
        what = "an allocation" if what == Kind.OUT_OF_MEMORY else what
        return " ".join(filter(None, [what, module, line]))


def layer_name(path: str) -> str:
    """Returns a module's path for a sentence, where a `Sequential`'s "0" would read as a value."""
    return f"layer {path}" if path[:1].isdigit() else path
