"""Puts together the keys of a bundle from the recorded call that is to blame."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from badbatch.batch.nested import map_tensors
from badbatch.live.capturing import generated, host_copies, outside_calls
from badbatch.live.capturing.blame import Blame
from badbatch.live.capturing.excerpt_step import Placed
from badbatch.live.capturing.outside_calls import OutsideCall
from badbatch.live.capturing.recorder import RecordedStep


@dataclass
class Draft:
    blame: Blame
    scratch: Path  # for the code that is generated
    placed: Placed | None = None  # what stands for each tensor; by default, a copy to be saved
    notes: list[str] = field(default_factory=list)
    dead: bool = field(default_factory=lambda: host_copies.device_is_dead())

    def keys(self) -> dict[str, Any]:
        flags = {"backward": self.blame.backward, "check_finite": self.blame.check_finite}
        keys = self._keys() | {name: True for name, is_set in flags.items() if is_set}
        step = self.blame.step
        if step and step.compiled_parts and not self.blame.excerpt:
            keys["compiled"] = step.compiled_parts
        self.notes += self.blame.notes
        return keys

    def _keys(self) -> dict[str, Any]:
        step, call = self.blame.step, self.blame.call
        if step and (found := self.blame.excerpt):
            model = next(iter(found.models.values()))
            self._note_step(step.name, model)
            self._note(f"The step is {found.quoted()}. `inputs` holds the variables that it reads.")
            return found.keys(step, self._placed, self.scratch)
        if step:
            self._note_step(step.name, step.state.model)
        if call and not (step and call.link):
            self._note(
                f"{call.name} was called at {call.line}, outside the model, so the bundle is that "
                "call and its arguments. To cut the batch instead, decorate a function "
                "`step(model, batch)` with `badbatch.capture`."
            )
            return outside_calls.as_model(self._readable(call), self.scratch)
        assert step is not None
        keys = {key: value for key, value in step.keys.items() if value is not None}
        keys |= {"model": step.state.rebuilt(self._placed), "inputs": _inputs(step)}
        if step.compiled_call:
            keys |= step.compiled_call.keys(keys["model"], self.scratch)
        if self.placed:
            keys["inputs"] = host_copies.map_batch(self.placed, keys["inputs"])
        if call:
            self._note(f"`loss_fn` is the call of {call.name} at {call.line}.")
            without_output = {**call.arguments, next(iter(call.arguments)): None}
            call = self._readable(replace(call, arguments=without_output))
            keys |= outside_calls.as_loss(call, self.scratch)
        if self.blame.late and not self.dead:
            self._note("The error came late, so the weights may be newer than the failing step.")
        return keys

    def _note_step(self, name: str, model: object) -> None:
        self._note(f"Captured in {name}. The model's class is {type(model).__name__}.")

    def _readable(self, call: OutsideCall) -> OutsideCall:
        return replace(call, arguments=map_tensors(self._placed, call.arguments))

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.placed:
            return self.placed(tensor)
        if not (tensor.is_meta or (self.dead and tensor.is_cuda)):
            # A trial on the host must not write to what was kept.
            return tensor if isinstance(tensor, torch.nn.Parameter) else host_copies.copied(tensor)
        step = self.blame.step
        if step is None or (copy := step.weights.copy_of(tensor)) is None:
            self._note("Large tensors that had no copy on the host were replaced by zeros.")
            return host_copies.zeroed(tensor)
        if step.weights.step != step.name:
            self._note(
                "The device could no longer be read, so the weights are older than the failing "
                f"step: they are from before {step.weights.step}."
            )
        return copy

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _inputs(step: RecordedStep) -> Any:
    """Returns the bundle's `inputs`. They are positional or named, so a mix of both is named."""
    if step.keys["step"] or step.compiled_call:
        return step.args[0]
    if not step.kwargs:
        return step.args
    parameters = inspect.signature(type(step.state.model).forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    if len(names) < len(step.args):
        raise TypeError("the model takes `*args` along with keywords, which a bundle cannot hold.")
    return dict(zip(names, step.args, strict=False)) | step.kwargs


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a folder for generated code, which is forgotten afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            generated.forget()
