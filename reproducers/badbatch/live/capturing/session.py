"""Joins what `run` and `capture` both do: record the steps, and write the one that is to blame."""

import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from torch import nn

from badbatch.bundle.record import Capture
from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Failure
from badbatch.hooks.finite import all_finite
from badbatch.hooks.sites import site_of, stack
from badbatch.live import host_copies
from badbatch.live.capturing import choosing, ranks, suspects
from badbatch.live.capturing.breaches import Breaches
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.findings import Finding, Told, tell_with_samples
from badbatch.live.capturing.first_bad_step import FirstBadStep
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.violations import WarnOfViolations
from badbatch.live.capturing.writing import Written, say, write
from badbatch.live.monitor import Mode, Monitor
from badbatch.live.scopes import raised_through
from badbatch.output import wording
from badbatch.output.results.files import BUNDLE, of_rank

# An error is known again by this attribute. Its id may be used anew, and to hold the error itself
# would keep its step's memory.
_MARK = "_badbatch_mark"
_LATE = "The error came late, so the weights may be newer than the failing step."


class Session:
    """One recording. A `capture` inside `badbatch run` joins the run's, and starts no second."""

    of_run: ClassVar["Callable[[], Session] | None"] = None  # returns that of the calling thread

    def __init__(
        self,
        model: nn.Module | None,
        folder: Path,
        mode: Mode = Mode.WATCH,
        beside: "Session | None" = None,
    ) -> None:
        """`beside` is the session of another thread of the same job."""
        self.recorder: Recorder = Recorder(beside.recorder.batches if beside else None)
        self.first_bad = FirstBadStep(self.recorder, folder)
        self.breaches = Breaches(lambda error: self.write_failure(error, folder, was_caught=True))
        warning = WarnOfViolations(self.recorder, folder)
        self.policies = [self.breaches, self.first_bad, self.recorder, warning]
        self.monitor = Monitor(self.policies, mode, model)
        self.failed: Written | None = None  # the bundle of the latest error
        self._latest: tuple[str, int] | None = None  # that error's mark, and the count of steps
        self._saved: set[Failure] = beside._saved if beside else set()

    def write_failure(
        self, error: BaseException, folder: Path, was_caught: bool = False
    ) -> Written | None:
        """Tells of `error`, and writes its step. Returns None if there is none, or that fails.

        Of errors that were caught, only the first at each place is written.
        """
        # A script may raise one error object again and again, so the step must be the same too.
        if self._latest == (vars(error).get(_MARK), self.recorder.count):
            return self.failed and _as_bundle(self.failed, folder, shutil.copyfile)
        if ranks.only_lost_its_peer(error):
            return None
        vars(error)[_MARK] = mark = uuid.uuid4().hex
        self._latest = mark, self.recorder.count
        frames = [frame for frame, _ in raised_through(error)]
        finding = self._finding(error)
        told = finding and self._tell(finding, error, folder)
        if finding and was_caught and finding.failure in self._saved:
            return None
        self._saved |= {finding.failure} if finding else set()
        if (first := self.first_bad.written) and not self._has_recovered():
            say(f"the weights were spoiled in {self.first_bad.step}, so that step is the bundle.")
            written: Written | None = _as_bundle(first, folder, shutil.move)
            self.first_bad.written = None
        else:
            notes = self._notes()
            if suspects.is_late(self.recorder, error) and not host_copies.device_is_dead():
                notes = (_LATE, *notes)
            seen = Capture(culprit=told.culprits[0] if told and told.culprits else None)
            blames = choosing.for_failure(self.recorder, error)
            tries = (write(self.recorder, x, folder, frames, BUNDLE, notes, seen) for x in blames)
            written = next(filter(None, tries), None)
        if told:
            told.name_bundle(written)
        self.failed, self._latest = written, self._latest if written else None
        return written

    def _finding(self, error: BaseException) -> Finding | None:
        """Returns None for an error that has nothing to do with a step."""
        suspect, steps = suspects.of_error(self.recorder, error), self.recorder.steps
        step = (suspect and suspect.step) or (steps[-1] if steps else None)
        if breach := self.breaches.behind(error):
            return Finding.of_breach(breach, step, "raised")
        if not (suspect or suspects.is_late(self.recorder, error)):
            return None
        name, line = type(error).__name__, site_of(raised_through(error), {}).line
        cause = f"{name}: {wording.error_line(str(error))}{wording.at_line(line)}"
        return Finding(step, Failure(name, line=line), cause, "raised")

    def _tell(self, finding: Finding, error: BaseException, folder: Path) -> Told:
        if not (breach := self.breaches.behind(error)):
            return Told(finding, folder)
        frames = [frame for frame, _ in (*raised_through(error), *stack())]
        # A server that fails again and again must not search its files each time.
        is_new = finding.failure not in self._saved
        return tell_with_samples(finding, breach, self.recorder.batches, frames, folder, is_new)

    def _has_recovered(self) -> bool:
        """Returns whether the script has put finite weights back, as from a checkpoint."""
        return not host_copies.device_is_dead() and all_finite(self.first_bad.weights)

    def _notes(self) -> tuple[str, ...]:
        """Says what is known of weights that are not finite, where no bundle shows their cause."""
        first, steps = self.first_bad, self.recorder.steps
        if first.step and not self._has_recovered():
            return (f"The gradients first stopped being finite in {first.step}.",)
        if not (first.updates and steps) or host_copies.device_is_dead():
            return ()
        if all_finite(steps[-1].state.model.parameters()):
            return ()
        return (
            f"The gradients of all {first.updates:,} updates were finite. So the optimizer, the "
            "script or a checkpoint put the NaN or infinity into the weights.",
        )


def _as_bundle(written: Written, folder: Path, bring: Callable[[Path, Path], object]) -> Written:
    """Makes a file that is written the bundle of `folder`. Where that fails, it stays as it is."""
    target = destination(folder)
    if written.path == target.folder / of_rank(BUNDLE, ranks.rank()):
        return written
    try:
        with target.placing(BUNDLE) as path:
            bring(written.path, path)
    except (OSError, BadInput) as error:
        say(f"could not write a bundle to {folder}: {error}")
        return written
    return replace(written, path=path)
