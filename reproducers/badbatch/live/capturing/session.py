"""Joins what `run` and `capture` both do: record the steps, and write the one that is to blame."""

import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from torch import nn

from badbatch.contract.errors import BadInput
from badbatch.hooks.finite import all_finite
from badbatch.live import host_copies
from badbatch.live.capturing import choosing, ranks, suspects
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.first_bad_step import FirstBadStep
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.violations import WarnOfViolations
from badbatch.live.capturing.writing import Written, say, write
from badbatch.live.monitor import Mode, Monitor
from badbatch.live.scopes import raised_through
from badbatch.output.results.files import BUNDLE, of_rank

# An error is known again by this attribute. Its id may be used anew, and to hold the error itself
# would keep its step's memory.
_MARK = "_badbatch_mark"
_LATE = "The error came late, so the weights may be newer than the failing step."


class Session:
    """One recording. A `capture` inside `badbatch run` joins the run's, and starts no second."""

    of_run: ClassVar["Session | None"] = None

    def __init__(self, model: nn.Module | None, folder: Path, mode: Mode = Mode.WATCH) -> None:
        self.recorder = Recorder()
        self.first_bad = FirstBadStep(self.recorder, folder)
        self.policies = [self.first_bad, self.recorder, WarnOfViolations(self.recorder, folder)]
        self.monitor = Monitor(self.policies, mode, model)
        self._latest: tuple[tuple[str, int], Written] | None = None  # with its error and its step

    def write_failure(self, error: BaseException, folder: Path) -> Written | None:
        """Writes the step behind `error`. Returns None if there is none, or none can be written."""
        # A script may raise one error object again and again, so the step must be the same too.
        if self._latest and self._latest[0] == (vars(error).get(_MARK), self.recorder.count):
            return _as_bundle(self._latest[1], folder, shutil.copyfile)
        if ranks.only_lost_its_peer(error):
            return None
        if (first := self.first_bad.written) and not self._has_recovered():
            say(f"the weights were spoiled in {self.first_bad.step}, so that step is the bundle.")
            written: Written | None = _as_bundle(first, folder, shutil.move)
            self.first_bad.written = None
        else:
            frames, notes = [frame for frame, _ in raised_through(error)], self._notes()
            if suspects.is_late(self.recorder, error) and not host_copies.device_is_dead():
                notes = (_LATE, *notes)
            blames = choosing.for_failure(self.recorder, error)
            tries = (write(self.recorder, x, folder, frames, notes=notes) for x in blames)
            written = next(filter(None, tries), None)
        vars(error)[_MARK] = mark = uuid.uuid4().hex
        self._latest = ((mark, self.recorder.count), written) if written else None
        return written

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
