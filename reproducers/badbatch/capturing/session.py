"""Joins what `run` and `capture` both do: record the steps, and write the one that is to blame."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from torch import nn

from badbatch.capturing import choosing, host_copies, ranks
from badbatch.capturing.first_bad_step import FirstBadStep
from badbatch.capturing.recorder import Recorder
from badbatch.capturing.scopes import raised_through
from badbatch.capturing.writing import Written, file_name, say, write
from badbatch.hooks.finite import all_finite


class Session:
    """One recording. A `capture` inside `badbatch run` joins the run's, and starts no second."""

    of_run: ClassVar["Session | None"] = None

    def __init__(self, model: nn.Module | None, folder: Path) -> None:
        self.recorder = Recorder(model, on_step=lambda: self.first_bad.on_step())
        self.first_bad: FirstBadStep = FirstBadStep(self.recorder, folder)
        self._latest: tuple[int, Written] | None = None  # with the id of its error

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.recorder.active(), self.first_bad.active():
            yield

    def write_failure(self, error: BaseException, folder: Path) -> Written | None:
        """Writes the step behind `error`. Returns None if there is none, or none can be written."""
        if self._latest and self._latest[0] == id(error):
            return _copied(self._latest[1], folder)
        if ranks.only_lost_its_peer(error):
            return None
        if (first := self.first_bad.written) and not self._has_recovered():
            say(f"the weights were spoiled in {self.first_bad.step}, so that step is the bundle.")
            written: Written | None = _copied(first, folder)
            first.path.unlink()
            self.first_bad.written = None
        else:
            frames, notes = [frame for frame, _ in raised_through(error)], self._notes()
            blames = (replace(x, notes=notes) for x in choosing.for_failure(self.recorder, error))
            written = next(
                filter(None, (write(self.recorder, x, folder, frames) for x in blames)), None
            )
        self._latest = (id(error), written) if written else None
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


def _copied(written: Written, folder: Path) -> Written:
    path = folder / file_name()
    if path != written.path:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(written.path, path)
    return replace(written, path=path)
