"""A loaded bundle: its step, and what else came with the file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from badbatch.bundle.record import Record
from badbatch.step.step import Step
from badbatch.user_code.sources import Source


@dataclass(frozen=True)
class Bundle:
    step: Step
    unused: Mapping[str, Any]  # keys of the stored dict that are no part of a step
    notes: tuple[str, ...]  # for the report
    script: Source | None  # what has run as `__main__`
    record: Record | None  # if `badbatch.save` wrote it
    redirected: bool  # loading it asked for a CUDA device, and was given another device

    @property
    def torch_version(self) -> str | None:
        """The release that saved it, if that is known."""
        return self.record.versions.get("torch") if self.record else None
