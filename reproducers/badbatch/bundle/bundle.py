"""Defines `Bundle`, a loaded file: its step, and the code and notes that came with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from badbatch.bundle.record import Record
from badbatch.bundle.step.step import Step
from badbatch.bundle.user_code.sources import SourceFile


@dataclass(frozen=True)
class Bundle:
    step: Step
    unused: Mapping[str, Any]  # keys of the stored dict that are no part of a step
    notes: tuple[str, ...]  # for the report
    script: SourceFile | None  # the statements of the user's script that have run as `__main__`
    record: Record | None  # None unless `badbatch.save` wrote the file
    redirected: bool  # loading it asked for a CUDA device, and was given another device
    gaps: Mapping[str, str] = field(default_factory=dict)
    """The globals of the user's that may have another value than in their run, each with why."""

    @property
    def torch_version(self) -> str | None:
        """The version of torch that saved the file, if that is known."""
        return self.record.versions.get("torch") if self.record else None
