"""Writes the call that is to blame as a bundle, with its samples and its devices."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from badbatch.bundle.record import Capture, Samples
from badbatch.bundle.saving import save_with
from badbatch.bundle.step.placement import Placement, reachable_tensors
from badbatch.bundle.step.step import BATCH_KEYS
from badbatch.guards import faults
from badbatch.live import host_copies, monitor
from badbatch.live.capturing.blames import Blame, OwnStatements
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.draft import Draft
from badbatch.live.capturing.generated import scratch_folder
from badbatch.live.capturing.recorder import RecordedStep, Recorder
from badbatch.live.samples.rows import samples_of
from badbatch.output.results.files import BUNDLE


@dataclass(frozen=True)
class Written:
    path: Path
    device: str  # where the step ran: "cpu" or "cuda:1"


def write(
    recorder: Recorder,
    blame: Blame,
    folder: Path,
    frames: Sequence[FrameType],
    name: str = BUNDLE,
    notes: Sequence[str] = (),
    seen: Capture | None = None,
) -> Written | None:
    """Writes the blamed call as a bundle. It never raises, which would hide the user's error.

    `frames` are searched for what tells more of the samples, such as a tokenizer. `seen` is what
    the caller knows already.
    """
    try:
        with monitor.paused(), scratch_folder() as scratch:
            keys = blame.keys(draft := Draft(blame.step, scratch))
            gpus = map(host_copies.gpu_of, reachable_tensors(keys))
            gpu = next((index for index in gpus if index is not None), None)
            set_by = blame.excerpt.set_by if isinstance(blame, OwnStatements) else {}
            samples = _samples(recorder, keys, frames)
            seen = replace(seen or Capture(), samples=samples, set_by=set_by)
            if gpu is not None:
                keys |= _gpu_keys(keys, blame.step, gpu)
            with destination(folder).placing(name) as path:
                save_with(path, keys, [*draft.notes, *notes], seen)
    except Exception as error:
        say(f"could not write a bundle to {folder}: {error}")
        return None
    say(f"wrote {blame.step.name if blame.step else 'the call'} to {path}")
    return Written(path, "cpu" if gpu is None else f"cuda:{gpu}")


def say(text: str) -> None:
    print(f"badbatch: {text}\n", end="", file=sys.stderr, flush=True)  # at once, as ranks share it


@contextlib.contextmanager
def loading_again() -> Iterator[None]:
    """Lets a block run the data set's code, which may draw random numbers or raise."""
    try:
        with monitor.paused(), host_copies.same_draws_afterwards():
            yield
    except Exception as error:
        say(f"could not tell which samples the batch holds: {faults.describe(error)}")


def _samples(
    recorder: Recorder, keys: dict[str, Any], frames: Sequence[FrameType]
) -> Samples | None:
    with loading_again():
        return samples_of({x: keys[x] for x in BATCH_KEYS if x in keys}, recorder.batches, frames)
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
