"""Tells what is known of a failure at once, before anything is saved that might fail or be slow."""

import contextlib
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from badbatch.bundle.record import Culprit
from badbatch.contract.errors import BadInput, printable
from badbatch.contract.failure import Failure
from badbatch.contract.sample_names import sample_name
from badbatch.engine.diagnosis.fingerprint import fingerprint
from badbatch.hooks.sites import statement_at
from badbatch.live.capturing import ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.recorder import RecordedStep
from badbatch.live.capturing.writing import Written, say
from badbatch.output.results import failures
from badbatch.secrets.patterns import masked, masked_fields


@dataclass(frozen=True)
class Finding:
    step: RecordedStep | None
    failure: Failure
    cause: str
    action: Literal["raised", "went_on"]
    culprits: Sequence[Culprit] = ()

    def __str__(self) -> str:
        rank, step = ranks.rank(), self.step.name if self.step else None
        where = ", ".join(filter(None, [rank and f"rank {rank}", step]))
        names = " and ".join(
            sample_name(x.index, x.keys, source=x.source) for x in self.culprits[:2]
        )
        more = f" and {len(self.culprits) - 2} more" if self.culprits[2:] else ""
        return ": ".join(filter(None, [where, names + more, self.cause]))


@dataclass(frozen=True)
class Told:
    line: failures.Line | None

    def name_bundle(self, written: Written | None) -> None:
        if self.line and written:
            with contextlib.suppress(OSError):
                self.line.name_bundle(written.path)


def tell(finding: Finding, folder: Path) -> Told:
    say(printable(masked(str(finding))))
    model, rank = finding.step and finding.step.state.model, ranks.rank()
    fields = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "host": socket.gethostname(),
        "rank": int(rank) if rank and rank.isdecimal() else 0,
        "step": finding.step and finding.step.number,
        "action": finding.action,
        "cause": finding.cause,
        "fingerprint": fingerprint(finding.failure, [statement_at(finding.failure.line)], model),
        "samples": [_fields_of(each) for each in finding.culprits],
    }
    try:
        return Told(failures.append(destination(folder).claimed_folder(), masked_fields(fields)))
    except (OSError, BadInput):  # the terminal has it, and saving the bundle will say what is wrong
        return Told(None)


def _fields_of(culprit: Culprit) -> dict[str, object]:
    fields = asdict(culprit)
    return {
        x: fields[x] for x in ("index", "keys", "source", "made_by") if x == "index" or fields[x]
    }
