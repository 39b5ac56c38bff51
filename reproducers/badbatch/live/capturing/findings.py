"""Tells what is known of a failure at once, before anything is tried that might fail or be slow."""

import contextlib
import os
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from badbatch.bundle.record import Culprit
from badbatch.contract.errors import BadInput, printable
from badbatch.contract.failure import Failure
from badbatch.contract.sample_names import sample_name, source_name
from badbatch.engine.diagnosis.fingerprint import fingerprint
from badbatch.guards.watch import Breach
from badbatch.hooks.sites import statement_at
from badbatch.integrations.offers import LoadedBatch
from badbatch.live.capturing import ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.recorder import RecordedStep
from badbatch.live.capturing.writing import Written, loading_again, say
from badbatch.live.samples.culprits import RefusedValues
from badbatch.output import wording
from badbatch.output.results import failures
from badbatch.secrets.patterns import masked, masked_fields

Action = Literal["raised", "went_on", "skipped"]


@dataclass(frozen=True)
class Finding:
    step: RecordedStep | None
    failure: Failure
    cause: str
    action: Action
    fingerprint: str
    culprits: Sequence[Culprit] = ()
    candidates: Sequence[int] = ()  # the indices of its batch, where no culprit is known

    @classmethod
    def of(
        cls, step: RecordedStep | None, failure: Failure, cause: str, action: Action
    ) -> "Finding":
        known_by = fingerprint(failure, [statement_at(failure.line)], step and step.state.model)
        return cls(step, failure, cause, action, known_by)

    @classmethod
    def of_breach(cls, breach: Breach, step: RecordedStep | None, action: Action) -> "Finding":
        violation = breach.violation
        value = wording.value_at(violation.argument, violation.coordinates, violation.value)
        cause = f"{value}; {wording.limit(violation)}{wording.at_line(violation.line)}"
        return cls.of(step, violation.failure, cause, action)

    def __str__(self) -> str:
        rank, step = ranks.rank(), self.step.name if self.step else None
        step = f"skipped {step}" if self.action == "skipped" else step
        where = ", ".join(filter(None, [rank and f"rank {rank}", step]))
        names = " and ".join(
            sample_name(x.index, x.keys, x.is_of_stream) for x in self.culprits[:2]
        )
        more = f" and {len(self.culprits) - 2} more" if self.culprits[2:] else ""
        return ": ".join(filter(None, [where, names + more, self.cause]))


class Told:
    """A finding that is on the terminal and in `failures.jsonl`. Later knowledge is added."""

    def __init__(self, finding: Finding, folder: Path) -> None:
        say(printable(masked(str(finding))))
        self.culprits = finding.culprits
        self._fields, self._line = _fields_of(finding), None
        # The terminal has it, and saving the bundle will say what is wrong with the folder.
        with contextlib.suppress(OSError, BadInput):
            self._line = failures.append(destination(folder).claimed_folder(), self._fields)

    def name_bundle(self, written: Written | None) -> None:
        if written:
            self._name_file(written.path)
            destination(written.path.parent).on_move[written.path] = self._name_file

    def add_note(self, note: str) -> None:
        say(note)
        self._add(note=note)

    def name_origin(self, culprit: Culprit | None) -> None:
        if culprit and (origin := culprit.made_by or _stored_at(culprit)):
            say(printable(masked(origin)))
            self.culprits = [culprit, *self.culprits[1:]]
            self._add(samples=[*map(_sample_fields, self.culprits)])

    def _name_file(self, path: Path | None) -> None:
        if self._line:
            self._add(bundle=path and os.path.relpath(path, self._line.file.parent))

    def _add(self, **fields: Any) -> None:
        self._fields |= masked_fields(fields)
        with contextlib.suppress(OSError):
            if self._line:
                self._line.rewrite(self._fields)


def tell_with_samples(
    finding: Finding,
    breach: Breach,
    recent: Iterable[LoadedBatch],
    frames: Sequence[FrameType],
    folder: Path,
    seeks_origin: bool,
) -> Told:
    """Tells of the samples that hold the refused values, and then of where those came from."""
    found, refused = breach.found, None
    with loading_again():
        if not (found.tensor is None or found.bad is None or found.tensor.is_floating_point()):
            inputs = finding.step and (finding.step.args, finding.step.kwargs)
            refused = RefusedValues(found.tensor, found.bad, recent, inputs)
            finding = replace(finding, culprits=refused.culprits(frames))
    told = Told(finding, folder)
    with loading_again():
        if refused and seeks_origin:
            first = next(iter(finding.culprits), None)
            told.name_origin(refused.with_origin(first, found.valid, frames))
    return told


def _stored_at(culprit: Culprit) -> str | None:
    keys = f" ({sample_name(None, culprit.keys)})" if culprit.keys else ""
    return f"the value is from {source_name(culprit.source)}{keys}" if culprit.source else None


def _fields_of(finding: Finding) -> dict[str, Any]:
    rank = ranks.rank()
    fields = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "host": socket.gethostname(),
        "rank": int(rank) if rank and rank.isdecimal() else 0,
        "step": finding.step and finding.step.number,
        "action": finding.action,
        "cause": finding.cause,
        "fingerprint": finding.fingerprint,
        "samples": [*map(_sample_fields, finding.culprits)],
        **({"candidates": [*finding.candidates]} if finding.candidates else {}),
        "bundle": None,
    }
    return dict(masked_fields(fields))


def _sample_fields(culprit: Culprit) -> dict[str, object]:
    fields = asdict(culprit)
    return {
        x: fields[x] for x in ("index", "keys", "source", "made_by") if x == "index" or fields[x]
    }
