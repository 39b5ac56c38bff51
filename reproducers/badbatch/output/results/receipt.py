"""Carries a run's settings to the script's program, and its bundles on to the diagnosis."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from badbatch.output.results.folder import ResultFolder


class Job(NamedTuple):
    """What `badbatch run` tells each process of the script, as a list in JSON."""

    out: str
    successor: list[str]  # a command that takes a `Receipt`
    bad_steps: str
    max_skips: int


@dataclass(frozen=True)
class Captured:
    bundle: Path
    device: str  # where the step ran: "cpu" or "cuda:1"
    claim: ResultFolder  # of the bundle's folder


@dataclass(frozen=True)
class Receipt:
    status: int  # that the script ended with; for a signal, its number below zero
    captured: Captured | None
    skipped: Sequence[tuple[Path, str]] = ()  # the bundle of each skipped step, and its device
    rank: str | None = None
    visible_gpus: dict[str, str] = field(default_factory=dict)  # as environment variables

    @property
    def has_bundles(self) -> bool:
        return bool(self.captured or self.skipped)

    @property
    def descriptors(self) -> list[int]:
        return [self.captured.claim.lock.descriptor] if self.captured else []

    def as_argument(self) -> str:
        return pickle.dumps(self).hex()

    @staticmethod
    def from_argument(text: str) -> "Receipt":
        receipt: Receipt = pickle.loads(bytes.fromhex(text))
        return receipt
