"""What a job needs before its first replay, and the faults in that set-up."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from badbatch.bundle.bundle import Bundle
from badbatch.bundle.load import load
from badbatch.engine.clock import Clock
from badbatch.engine.target import Target
from badbatch.engine.tester import Tester
from badbatch.errors import BadInput
from badbatch.guards.select import rules_for
from badbatch.hooks import internals
from badbatch.hooks.redirect import Redirect
from badbatch.log import Log
from badbatch.replay import device as devices
from badbatch.replay.device import Device
from badbatch.replay.process import ProcessRunner
from badbatch.replay.trial import UNBUILDABLE, LoadedStep
from badbatch.report import REPORT_JSON, RESULT_FILES
from badbatch.request import Request
from badbatch.step.step import Step, misfit, natural_calling
from badbatch.user_code.pickling import MAIN


@dataclass(frozen=True)
class Workplace:
    """What the engine has made ready before a request arrives."""

    scratch: Path
    clock: Clock
    tester: Tester
    threads: int


def prepared_output(request: Request) -> Path:
    out = Path(request.out)
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in RESULT_FILES:
            # Files of an earlier run must not pass for this one's. The input is not ours to remove.
            if not ((out / name).exists() and (out / name).samefile(request.bundle)):
                (out / name).unlink(missing_ok=True)
        (out / REPORT_JSON).touch()
        (out / REPORT_JSON).unlink()
    except OSError as error:
        message = f"The results cannot be written to {out}: {error.strerror}."
        raise BadInput("bad_output", message, "Choose another folder with `-o`.") from error
    return out


def replayer_for(
    request: Request, bundle: Bundle, device: Device, log: Log | None, place: Workplace
) -> ProcessRunner:
    # The bundle was loaded on the host. Code that asked for the GPU as it loaded must load again.
    reloads = device.type == "cuda" and bundle.redirected
    # Code that raised the thread count as it loaded may have started a pool, which no fork has.
    fork = not reloads and torch.get_num_threads() == 1 and internals.may_fork(device.visible)
    if fork:
        make = functools.partial(_subject, bundle, device, log)
    else:
        make = functools.partial(_loaded_subject, request, device, log)
    return ProcessRunner(make, fork, place.threads, place.scratch / "trial.log")


def _subject(bundle: Bundle, device: Device, log: Log | None) -> LoadedStep:
    redirect = Redirect(device.local_name)
    redirect.used = bundle.redirected
    return LoadedStep(bundle.step, redirect, rules_for(log, bundle.torch_version))


def _loaded_subject(request: Request, device: Device, log: Log | None) -> LoadedStep:
    """For a trial process that is no fork. It inherits the path that the code was installed on."""
    devices.start(device.type)  # before the load, which would blame the bundle for a bad driver
    return _subject(load(request, Redirect(device.local_name)), device, log)


def _is_from_script(step: Step) -> bool:
    parts = (*step.stateful, *getattr(step.model, "modules", tuple)())
    return any(getattr(part, "__module__", None) in MAIN for part in parts)


def refuse_broken_setup(step: Step, bug: Target) -> None:
    """Some errors are about how the bundle was put together, and shrinking them helps nobody."""
    failure, inputs = bug.failure, step.batch["inputs"]
    if failure.kind in ("ModuleNotFoundError", "ImportError"):
        message = f"The model cannot run here: {failure.message}."
        remedy = "Add your own modules with `--code`, and install packages where the replay runs."
        raise BadInput("missing_module", message, remedy)
    if failure.kind == "NameError" and _is_from_script(step):
        message = f"The model needs a global of the script that saved it: {failure.message}."
        remedy = "Add that script with `--code`, or save the bundle with `badbatch.save`."
        raise BadInput("missing_global", message, remedy)
    if failure.kind == UNBUILDABLE:
        message = f"The batch cannot be taken apart and put together again: {failure.message}"
        remedy = "Register an adapter for its type with `badbatch.register_adapter`."
        raise BadInput("bad_container", message, remedy)
    guessed = step.calling != natural_calling(inputs) and not step.has("step")
    at_the_door = not bug.original.read and failure.kind in (
        "TypeError",
        "AttributeError",
        "KeyError",
    )
    if at_the_door and (guessed or "argument" in failure.message):
        raise misfit(inputs, f"the call raised {failure.kind}: {failure.message}")
