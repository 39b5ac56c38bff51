"""Carries what a failed run has left, from the script's program to the one that diagnoses it."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from badbatch.output.results.folder import ResultFolder


@dataclass(frozen=True)
class Captured:
    bundle: Path
    device: str  # where the step ran: "cpu" or "cuda:1"
    claim: ResultFolder  # of the bundle's folder
    visible_gpus: dict[str, str] = field(default_factory=dict)  # as environment variables


@dataclass(frozen=True)
class Receipt:
    status: int  # that the script ended with; for a signal, its number below zero
    captured: Captured | None

    def as_argument(self) -> str:
        return pickle.dumps(self).hex()

    @staticmethod
    def from_argument(text: str) -> "Receipt":
        receipt: Receipt = pickle.loads(bytes.fromhex(text))
        return receipt
