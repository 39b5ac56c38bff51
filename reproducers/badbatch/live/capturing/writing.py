"""Writes the call that is to blame as a bundle, with its samples and its devices."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from badbatch.bundle.record import Capture, Samples
from badbatch.bundle.saving import save_with, saved_in_memory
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


@dataclass(frozen=True)
class Contents:
    """What goes into a bundle."""

    blame: Blame
    frames: Sequence[FrameType]  # searched for what tells more of the samples, such as a tokenizer
    notes: Sequence[str] = ()
    seen: Capture = field(default_factory=Capture)  # what the caller knows already


def write(
    recorder: Recorder, contents: Contents, folder: Path, name: str = BUNDLE
) -> Written | None:
    """Writes the blamed call as a bundle. It never raises, which would hide the user's error."""
    with _saying_why_not(folder), _gathered(recorder, contents) as (keys, notes, seen, device):
        save = functools.partial(save_with, stored=keys, notes=notes, capture=seen)
        return _placed(save, _name_of(contents.blame), device, folder, name)
    return None


def prepared(
    recorder: Recorder, contents: Contents, folder: Path
) -> Callable[[], Written | None] | None:
    """As `write`, but it only takes a copy. What it returns does the rest, in any thread."""
    with _saying_why_not(folder), _gathered(recorder, contents) as (keys, notes, seen, device):
        save = saved_in_memory(keys, notes, seen)
        return functools.partial(_placed, save, _name_of(contents.blame), device, folder, BUNDLE)
    return None


@contextlib.contextmanager
def _gathered(
    recorder: Recorder, contents: Contents
) -> Iterator[tuple[dict[str, Any], list[str], Capture, str]]:
    blame = contents.blame
    with monitor.paused(), scratch_folder() as scratch:
        keys = blame.keys(draft := Draft(blame.step, scratch))
        gpus = map(host_copies.gpu_of, reachable_tensors(keys))
        gpu = next((index for index in gpus if index is not None), None)
        set_by = blame.excerpt.set_by if isinstance(blame, OwnStatements) else {}
        samples = _samples(recorder, keys, contents.frames)
        seen = replace(contents.seen, samples=samples, set_by=set_by)
        if gpu is not None:
            keys |= _gpu_keys(keys, blame.step, gpu)
        yield keys, [*draft.notes, *contents.notes], seen, "cpu" if gpu is None else f"cuda:{gpu}"


def _placed(
    save: Callable[[Path], object], what: str, device: str, folder: Path, name: str
) -> Written | None:
    with _saying_why_not(folder):
        with destination(folder).placing(name) as path:
            save(path)
        say(f"wrote {what} to {path}")
        return Written(path, device)
    return None


def _name_of(blame: Blame) -> str:
    return blame.step.name if blame.step else "the call"


@contextlib.contextmanager
def _saying_why_not(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"could not write a bundle to {folder}: {error}")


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
