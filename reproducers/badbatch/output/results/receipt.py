"""Carries what a failed run has left, from the script's program to the one that diagnoses it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from badbatch.output.results.folder import ResultFolder
from badbatch.output.results.locks import Lock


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

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Receipt":
        fields = json.loads(text)
        if (found := fields["captured"]) is None:
            return cls(fields["status"], None)
        own, lock = found["claim"], found["claim"]["lock"]
        claim = ResultFolder(
            Path(own["folder"]), Lock(Path(lock["file"]), lock["descriptor"]), own["rank"]
        )
        captured = Captured(Path(found["bundle"]), found["device"], claim, found["visible_gpus"])
        return cls(fields["status"], captured)
