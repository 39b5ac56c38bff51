"""Joins what `run` and `capture` both do: record the steps, and write the one that is to blame."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from torch import nn

from badbatch.contract.errors import BadInput
from badbatch.hooks.finite import all_finite
from badbatch.live.capturing import choosing, host_copies, ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.first_bad_step import FirstBadStep
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.scopes import raised_through
from badbatch.live.capturing.writing import Written, say, write
from badbatch.output.results.files import BUNDLE, of_rank

# An error is known again by this attribute. Its id may be used anew, and to hold the error itself
# would keep its step's memory.
_MARK = "_badbatch_mark"


class Session:
    """One recording. A `capture` inside `badbatch run` joins the run's, and starts no second."""

    of_run: ClassVar["Session | None"] = None

    def __init__(self, model: nn.Module | None, folder: Path) -> None:
        self.recorder = Recorder(model, on_step=self._on_step)
        self.first_bad: FirstBadStep = FirstBadStep(self.recorder, folder)
        self._latest: tuple[str, Written] | None = None  # with the mark of its error

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.recorder.active(), self.first_bad.active():
            yield

    def write_failure(self, error: BaseException, folder: Path) -> Written | None:
        """Writes the step behind `error`. Returns None if there is none, or none can be written."""
        if self._latest and self._latest[0] == vars(error).get(_MARK):
            return _as_bundle(self._latest[1], folder, shutil.copyfile)
        if ranks.only_lost_its_peer(error):
            return None
        if (first := self.first_bad.written) and not self._has_recovered():
            say(f"the weights were spoiled in {self.first_bad.step}, so that step is the bundle.")
            written: Written | None = _as_bundle(first, folder, shutil.move)
            self.first_bad.written = None
        else:
            frames, notes = [frame for frame, _ in raised_through(error)], self._notes()
            blames = (replace(x, notes=notes) for x in choosing.for_failure(self.recorder, error))
            written = next(
                filter(None, (write(self.recorder, x, folder, frames) for x in blames)), None
            )
        vars(error)[_MARK] = mark = uuid.uuid4().hex
        self._latest = (mark, written) if written else None
        return written

    def _on_step(self) -> None:
        self._latest = None  # a script may raise one error object again and again
        self.first_bad.on_step()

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
