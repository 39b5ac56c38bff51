"""Joins what `run` and `capture` both do: record the steps, and write the one that is to blame."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NoReturn

from torch import nn

from badbatch.bundle.record import Capture
from badbatch.contract.bad_steps import Handling
from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Failure
from badbatch.hooks.finite import all_finite
from badbatch.hooks.sites import site_of, stack
from badbatch.live import host_copies
from badbatch.live.capturing import choosing, ranks, suspects
from badbatch.live.capturing.bad_step import BadStep
from badbatch.live.capturing.breaches import Breaches
from badbatch.live.capturing.deferral import Deferral
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.findings import Finding, Told, tell_with_samples
from badbatch.live.capturing.first_bad_step import FirstBadStep
from badbatch.live.capturing.logbook import Logbook
from badbatch.live.capturing.passes import Passes
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.skipping import Skipper
from badbatch.live.capturing.violations import WarnOfViolations
from badbatch.live.capturing.writing import Contents, Written, say, write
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
        mode: Mode,
        handling: Handling = Handling(),  # noqa: B008
        beside: "Session | None" = None,
    ) -> None:
        """`beside` is the session of another thread of the same job."""
        self.handling = handling
        self.recorder: Recorder = Recorder(beside.recorder.batches if beside else None)
        self.breaches = Breaches(lambda error: self.write_failure(error, folder, was_caught=True))
        recorder, passes = self.recorder, Passes(self.recorder)
        self.logbook = Logbook(recorder, passes, folder)
        self._deferral = Deferral(recorder, passes, self._skips, self.breaches.note, self._stop)
        parts = recorder, passes, self._deferral, self.logbook
        self._skipper = Skipper(*parts, self._skips, self._stop)
        self.first_bad = FirstBadStep(*parts, self._action, self._stop)
        policies = [self.breaches, recorder, self._deferral, passes, self._skipper, self.first_bad]
        policies.append(WarnOfViolations(recorder, folder))
        self.monitor = Monitor(policies, mode, model, self._deferral)
        self.failed: Written | None = None  # the bundle of the latest error
        self._latest: tuple[str, int] | None = None  # that error's mark, and the count of steps
        self._saved: set[Failure] = beside._saved if beside else set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.monitor.active(), self._skipper.active():
            yield

    def settle(self) -> None:
        """Reports what has gone wrong since the latest step, where no error will tell of it."""
        self.breaches.settle()
        if bad := self._skipper.unsettled():
            self.failed = self.logbook.add(bad, "raised") or self.failed

    def end_block(self) -> None:
        """Raises where a `capture` of its own would leave the rest of a bad step to the script."""
        if Session.of_run is None:
            self._skipper.refuse_unseen_update()
            if bad := self._skipper.unsettled():
                self._stop(bad)

    def _action(self) -> str:
        is_spent = self._skipper.count >= self.handling.max_skips
        return "stop" if is_spent and self.handling.bad_steps == "skip" else self.handling.bad_steps

    def _skips(self) -> bool:
        return self._action() == "skip"

    def _stop(self, bad: BadStep) -> NoReturn:
        if self._action() != self.handling.bad_steps:
            say(f"the limit of {self.handling.max_skips} skipped steps is reached (--max-skips).")
        self._mark(error := bad.error())
        with self.recorder.stepping_aside():
            self.failed = self.logbook.add(bad, "raised")
        raise error

    def _mark(self, error: BaseException) -> None:
        vars(error)[_MARK] = mark = uuid.uuid4().hex
        self._latest = mark, self.recorder.count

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
        self._mark(error)
        if bad := self._skipper.unsettled():  # the script has tripped over a NaN of ours
            self.failed = self.logbook.add(bad, "raised")
            return self.failed and _as_bundle(self.failed, folder, shutil.copyfile)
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
            tries = (write(self.recorder, Contents(x, frames, notes, seen), folder) for x in blames)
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
        return Finding.of(step, Failure(name, line=line), cause, "raised")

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
        if first.step or not (first.finite_updates and steps) or host_copies.device_is_dead():
            return ()
        if all_finite(steps[-1].state.model.parameters()):
            return ()
        return (
            f"The gradients of all {first.finite_updates:,} updates were finite. So the optimizer, "
            "the script or a checkpoint put the NaN or infinity into the weights.",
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
