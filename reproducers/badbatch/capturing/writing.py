"""Turns a failure's recorded calls into a bundle on disk."""

import contextlib
import inspect
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from badbatch.bundle.load import assemble
from badbatch.bundle.record import Samples
from badbatch.bundle.saving import save_with
from badbatch.capturing import generated, host_copies, outside_calls
from badbatch.capturing.blame import Blame, comes_from_tensors, for_error, late_blame
from badbatch.capturing.excerpt_step import excerpt_steps
from badbatch.capturing.outside_calls import OutsideCall
from badbatch.capturing.recorder import RecordedStep, Recorder
from badbatch.capturing.samples import samples_of
from badbatch.guards import faults
from badbatch.guards.block import guard
from badbatch.guards.violation import Violation
from badbatch.hooks.redirect import Redirect
from badbatch.step import source
from badbatch.step.placement import Placement, reachable_tensors
from badbatch.step.step import BATCH_KEYS
from badbatch.trees import map_tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    path: Path
    device: str  # where the step ran: "cpu" or "cuda:1"


def write_failure(recorder: Recorder, error: BaseException, folder: Path) -> Written | None:
    """Writes the step that raised `error`. Returns None if no step did, or if it cannot be written."""
    blame = for_error(recorder, error)
    with recorder.paused(), _scratch() as scratch:
        found = _excerpt_for(recorder, blame, error, scratch)
    if found and (written := write(recorder, found, folder)):
        return written
    return write(recorder, blame, folder) if blame else None


def write(recorder: Recorder, blame: Blame, folder: Path) -> Written | None:
    """Writes the blamed call as a bundle. It never raises, which would hide the user's error."""
    try:
        with recorder.paused(), _scratch() as scratch:
            blame = _first_to_fail(recorder, scratch) if blame.late else blame
            draft = _Draft(blame, scratch)
            keys = draft.keys()
            gpu = next(
                (n for n in map(host_copies.gpu_of, reachable_tensors(keys)) if n is not None), None
            )
            samples = _samples(recorder, keys)
            if gpu is not None:
                keys |= _gpu_keys(keys, blame.step, gpu)
            path = save_with(folder / _file_name(), keys, draft.notes, samples)
    except Exception as error:
        say(f"could not write a bundle to {folder}: {error}")
        return None
    say(f"wrote {blame.step.name if blame.step else 'the call'} to {path}")
    return Written(path, "cpu" if gpu is None else f"cuda:{gpu}")


def say(text: str) -> None:
    print(f"badbatch: {text}", file=sys.stderr, flush=True)


@dataclass
class _Draft:
    blame: Blame
    scratch: Path
    notes: list[str] = field(default_factory=list)
    dead: bool = field(default_factory=lambda: host_copies.device_is_dead())

    def keys(self) -> dict[str, Any]:
        step, call = self.blame.step, self.blame.call
        if step and (found := self.blame.excerpt):
            model = next(iter(found.models.values()))
            self._note(f"Captured in {step.name} of {type(model).__name__}.")
            self._note(f"The step is {found.quoted()}. `inputs` holds the variables that it reads.")
            return found.keys(step, self._placed, self.scratch)
        if step:
            self._note(f"Captured in {step.name} of {type(step.state.model).__name__}.")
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
        if call:
            self._note(f"`loss_fn` is the call of {call.name} at {call.line}.")
            without_output = {**call.arguments, next(iter(call.arguments)): None}
            call = self._readable(replace(call, arguments=without_output))
            keys |= outside_calls.as_loss(call, self.scratch)
        if self.blame.late and not self.dead:
            self._note("The error came late, so the weights may be newer than the failing step.")
        return keys | ({"backward": True} if self.blame.backward else {})

    def _readable(self, call: OutsideCall) -> OutsideCall:
        return replace(call, arguments=map_tensors(self._placed, call.arguments))

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_meta or (self.dead and tensor.is_cuda)):
            # A trial on the host must not write to what was kept.
            return tensor if isinstance(tensor, torch.nn.Parameter) else host_copies.copied(tensor)
        step = self.blame.step
        if step is None or id(tensor) not in step.weights.copies:
            self._note("Large tensors that had no copy on the host were replaced by zeros.")
            return host_copies.zeroed(tensor)
        if step.weights.step != step.name:
            self._note(
                "The device could no longer be read, so the weights are older than the failing "
                f"step: they are from before {step.weights.step}."
            )
        return step.weights.copies[id(tensor)][1]

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _excerpt_for(
    recorder: Recorder, blame: Blame | None, error: BaseException, scratch: Path
) -> Blame | None:
    """Returns the user's own statements to blame, where they say more than one call and its loss."""
    # An excerpt is run once to test it, and with several ranks it might wait for the others.
    cannot_run = isinstance(error, torch.OutOfMemoryError) or _rank() is not None
    has_better = recorder.enclosing or (blame and (blame.late or blame.backward))
    if cannot_run or has_better or not (blame or comes_from_tensors(error)):
        return None
    whole = blame.step if blame and (blame.call is None or blame.call.link) else None
    try:
        for found in excerpt_steps(recorder, error):
            if whole and found.only_calls(whole.state.model):
                return None
            for step in reversed(recorder.steps):
                if found.updates_weights or found.fails_again(step, error, scratch):
                    return Blame(step, excerpt=found)
    except Exception as fault:  # such as a source file that has been edited since it was imported
        log.debug("no excerpt of the script: %r", fault)
    return None


def _samples(recorder: Recorder, keys: dict[str, Any]) -> Samples | None:
    try:
        with torch.random.fork_rng([]):
            return samples_of(
                {key: keys[key] for key in BATCH_KEYS if key in keys}, recorder.batches
            )
    except Exception as error:  # it loads samples again, which runs the user's code
        say(f"could not tell which samples the batch holds: {faults.describe(error)}")
        return None


def _gpu_keys(keys: dict[str, Any], step: RecordedStep | None, gpu: int) -> dict[str, Any]:
    """Returns the keys that say which tensors were on the GPU, and the state of its generator."""

    def on_gpu(parts: list[Any]) -> tuple[torch.Tensor, ...]:
        return tuple(
            each for each in reachable_tensors(parts) if host_copies.gpu_of(each) is not None
        )

    model = [value for key, value in keys.items() if key not in BATCH_KEYS]
    added = {"on_gpu": Placement(on_gpu(model), on_gpu([*map(keys.get, BATCH_KEYS)])).as_key()}
    state = step.cuda_rng_states.get(gpu) if step and "rng_state" in keys else None
    return added if state is None else {**added, "cuda_rng_state": state}


def _inputs(step: RecordedStep) -> Any:
    """Returns the bundle's `inputs`. They are positional or named, so a mix of both is named."""
    if step.keys["step"]:
        return step.args[0]
    if not step.kwargs:
        return step.args
    parameters = inspect.signature(type(step.state.model).forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    if len(names) < len(step.args):
        raise TypeError("the model takes `*args` along with keywords, which a bundle cannot hold.")
    return dict(zip(names, step.args, strict=False)) | step.kwargs


def _first_to_fail(recorder: Recorder, scratch: Path) -> Blame:
    """Finds the call that a late error came from, by trying the recent ones on the host."""
    suspects = []
    for blame in map(late_blame, recorder.steps):
        unlinked = blame.call and not blame.call.link
        suspects += [blame, replace(blame, call=None)] if unlinked else [blame]
    return next((each for each in suspects if _breaks_a_rule(each, scratch)), suspects[-1])


def _breaks_a_rule(blame: Blame, scratch: Path) -> bool:
    keys = _Draft(blame, scratch).keys() | {"backward": False}
    try:
        with torch.random.fork_rng([]), torch.no_grad(), Redirect("cpu").active(), guard():
            step = assemble(keys)
            source.execute(
                source.calling(step, "cpu"),
                step,
                host_copies.map_batch(host_copies.copied, step.batch),
            )
    except Exception as error:
        return isinstance(error, Violation)
    return False


def _file_name() -> str:
    return "bundle.pt" if (rank := _rank()) is None else f"bundle-rank{rank}.pt"


def _rank() -> str | None:
    """Returns this process's rank, or None if there is only one."""
    rank, ranks = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, ranks = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    return None if ranks == "1" else rank


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            generated.forget()
