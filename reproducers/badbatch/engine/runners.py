"""Starts the process that runs a job's trials, and says what to do if its GPU will not serve."""

import functools
import importlib
import logging
from dataclasses import replace

import torch

from badbatch.bundle.bundle import Bundle
from badbatch.bundle.input_files import InputFiles
from badbatch.bundle.load import load
from badbatch.bundle.user_code import opened_files
from badbatch.bundle.user_code.install import REGISTERING, find_files_at_home
from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Kind
from badbatch.contract.report import Report
from badbatch.contract.request import Request
from badbatch.cuda import error_texts, gpus
from badbatch.cuda.log import Log
from badbatch.engine.load import Job, register_saved_rules
from badbatch.engine.tester import Tester
from badbatch.guards.select import rules_for
from badbatch.guards.watch import Watch
from badbatch.hooks import internals, operators
from badbatch.hooks.redirect import Redirect
from badbatch.replay import device as devices
from badbatch.replay.device import Device
from badbatch.replay.process import CannotStart, ProcessRunner
from badbatch.replay.trial import LoadedStep

log = logging.getLogger(__name__)


def process_runner(job: Job, threads: int, tester: Tester) -> ProcessRunner:
    """Returns a runner whose processes are forks of this one, where that is safe."""
    job.device.hide_others()
    # The bundle was loaded on the host. Code that asked for the GPU as it loaded must load again.
    reloads = job.device.type == "cuda" and job.bundle.redirected
    # Code that raised the thread count as it loaded may have started a pool, which no fork has.
    fork = not reloads and torch.get_num_threads() == 1 and internals.may_fork(job.device.visible)
    if fork:
        load_step = functools.partial(
            on_device, job.bundle, job.device, job.log, job.weights_that_fit
        )
    else:
        log.debug("this process cannot be forked, so each trial process loads the bundle itself")
        where = job.request, job.files, job.device, job.log, job.weights_that_fit
        compiled = job.bundle.step.runs_compiled
        load_step = functools.partial(_loaded_again, *where, compiled, tuple(REGISTERING))

    def import_along(module: str) -> None:
        tester.import_ahead(module)
        if fork:
            importlib.import_module(module)

    chores = [functools.partial(_prepare_guard, job)] if fork else []
    return ProcessRunner(load_step, fork, threads, import_along, [*chores, Report.model_rebuild])


def _prepare_guard(job: Job) -> None:
    """Finds the operators of the rules and gives them kernels, which later forks then inherit."""
    watch = Watch(rules_for(job.log, job.bundle.torch_version), lambda *_: False)
    with watch.active(), operators.paused():
        pass


def on_device(
    bundle: Bundle, device: Device, error_log: Log | None, weights_that_fit: float
) -> LoadedStep:
    redirect = Redirect(device.local_name)
    redirect.used = bundle.redirected
    return LoadedStep(
        bundle.step, redirect, rules_for(error_log, bundle.torch_version), weights_that_fit
    )


def cpu_instead(job: Job, error: CannotStart) -> Device:
    """Returns the CPU, with the reason for it. Raises instead if the user asked for the GPU."""
    gpu, is_auto = job.device.name, job.request.options.device == "auto"
    did_not_fit = error_texts.kind_of(error.reason) is Kind.OUT_OF_MEMORY
    if not did_not_fit and (complaint := gpus.try_gpu(0)):  # the only one that is still visible
        cause, remedy = gpus.cause_and_remedy(complaint)
        if not is_auto:
            raise BadInput("no_device", f"{gpu} cannot be used. {cause}", remedy) from error
        return devices.cpu(f"{gpu} cannot be used. {cause} {remedy}")
    if not is_auto:
        raise error
    return devices.cpu(f"The model cannot be put on {gpu}: {error.reason.partition('. ')[0]}.")


def _loaded_again(
    request: Request,
    files: InputFiles,
    device: Device,
    error_log: Log | None,
    weights_that_fit: float,
    runs_compiled: bool,
    registering: tuple[str, ...],
) -> LoadedStep:
    """Runs in a new interpreter, which inherits the import path that the code was installed on."""
    find_files_at_home(request.code)
    opened_files.watch()
    devices.start(device.type)  # before the load, which would blame the bundle for a bad driver
    for module in registering:
        importlib.import_module(module)
    with files.being_read():
        bundle = load(request, Redirect(device.local_name))
    register_saved_rules(bundle)
    bundle = replace(bundle, step=replace(bundle.step, runs_compiled=runs_compiled))
    return on_device(bundle, device, error_log, weights_that_fit)
