"""Runs one trial: cuts the batch, runs the step, says what happened, and restores the model."""

import contextlib
import logging
import math
import os
import pickle
import random
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from badbatch.batch.cut import cut
from badbatch.batch.nested import tensors_in
from badbatch.batch.tree import Node
from badbatch.bundle.load import assemble
from badbatch.bundle.packing import own_name, tensors_of, unpack
from badbatch.bundle.step import source
from badbatch.bundle.step.constructors import constructors_of
from badbatch.bundle.step.runtime import move_to
from badbatch.bundle.step.snapshot import Snapshot
from badbatch.bundle.step.step import Step
from badbatch.bundle.user_code.sources import imported_sources
from badbatch.contract.failure import Failure, Kind
from badbatch.cuda import error_texts
from badbatch.guards.block import must_stop
from badbatch.guards.kernels import launches
from badbatch.guards.select import cuda_texts_of
from badbatch.guards.table import BadArgument, Rule
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks import internals
from badbatch.hooks.observer import unobserved
from badbatch.hooks.operators import Call
from badbatch.hooks.redirect import Redirect
from badbatch.hooks.sites import site_of, statement_at
from badbatch.processes import guest
from badbatch.replay import device as devices
from badbatch.replay import own_errors
from badbatch.replay.counters import noting_counters
from badbatch.replay.kernel_launches import KernelLaunches
from badbatch.replay.long_recurrence import whole_if_long
from badbatch.replay.outcome import (
    MAX_LISTED_VIOLATIONS,
    MAX_VIOLATIONS,
    Outcome,
    TracedFailure,
    TracedViolation,
)
from badbatch.replay.requests import (
    FindConstructors,
    ListCounters,
    ListOperators,
    ListViolations,
    TellEarly,
    Trial,
    TrialRequest,
)
from badbatch.replay.slicing.failing_call import FailingCall
from badbatch.replay.slicing.program import Operation
from badbatch.replay.trace import Trace
from badbatch.replay.work_limit import ELEMENTS_AFTER_VIOLATION, OutOfReach, whole_run_elements

log = logging.getLogger(__name__)

MAX_MESSAGE = 2000
_TORCH = os.path.dirname(torch.__file__) + os.sep
_AUTOGRAD = os.path.dirname(torch.autograd.__file__) + os.sep


class _Unrepairable(BaseException):
    """Ends a run at a violation that cannot be repaired. The user's `except` must not catch it."""


class LoadedStep:
    """A step on its device, ready for any number of trials."""

    def __init__(
        self,
        step: Step,
        redirect: Redirect,
        rules: Sequence[Rule],
        weights_that_fit: float = math.inf,
    ) -> None:
        """The device is the target of `redirect`."""
        self.step, self.rules, self.device = step, rules, redirect.target.type
        self.weights_that_fit = weights_that_fit
        self.tell_early: Callable[[Outcome], None] = lambda _: None
        self._saw_triton = launches.is_possible()
        self.remains: object = None  # of a run on a dead device, which must not be freed
        self.root = step.batch_tree()
        self.written_for_cpu = self.needs_compiler = False
        self._on_host = step.placement.host_leaves(self.root)
        self._redirect, self._every_call = redirect, redirect.used
        devices.start(self.device)
        self._snapshot: Snapshot | None = self._brought_to_device()

    def run(self, trial: TrialRequest) -> Outcome:
        if isinstance(trial, FindConstructors):
            with self._redirect.active():
                return Outcome(constructors=constructors_of(self.step))
        outcome = self._attempt(trial)
        while not outcome.needs_restart and self._adapts_to(outcome):
            outcome = self._attempt(trial)
        return replace(
            outcome, redirected=self._redirect.used, written_for_cpu=self.written_for_cpu
        )

    def placed(self, leaf: Node) -> Any:
        value = leaf.value
        if self.device == "cpu" or leaf.path in self._on_host or not torch.is_tensor(value):
            return value
        return value.detach().cuda().requires_grad_(value.requires_grad)

    def redirected(self) -> contextlib.AbstractContextManager[None]:
        return self._redirect.active(self._every_call)

    def _adapts_to(self, outcome: Outcome) -> bool:
        """Turns on the remedy for an error that the replay itself may have caused, if one is left.

        Each remedy slows every call, so it starts only once a run has shown the need.
        """
        message = outcome.raised.failure.message if outcome.raised else ""
        if not self._every_call and (self._redirect.used or error_texts.wants_another_gpu(message)):
            log.debug("the code names a GPU, so every call of torch is redirected from now on")
            self._every_call = True
        elif (
            not self.written_for_cpu
            and self.device == "cuda"
            and error_texts.mixes_devices(message)
        ):
            log.debug("the step mixes devices, so the tensors that it creates go to the GPU")
            self.written_for_cpu = True
        elif outcome.raised and launches.is_possible() and not self._saw_triton:
            self._saw_triton = True  # the step imported it, too late for this run to take it over
        elif not self.needs_compiler and outcome.raised and outcome.raised.by_compiler:
            self.needs_compiler = True  # `flex_attention` and `torch.cond` cannot run without it
            torch.compiler.reset()  # it remembers each function that it was kept from compiling
        else:
            return False
        return True

    def _attempt(self, trial: Trial) -> Outcome:
        if trial.stand_in:
            outcome = _Run(self, self._stand_in(trial.stand_in), trial).outcome()
        else:
            self._snapshot = self._snapshot or self._brought_to_device()
            outcome = _Run(self, self.step, trial).outcome()
        if outcome.needs_restart or (self._snapshot and not self._snapshot.restore()):
            return replace(outcome, needs_restart=True)
        ran_out = outcome.raised and outcome.raised.failure.kind == Kind.OUT_OF_MEMORY
        if ran_out or (trial.stand_in and self.device == "cuda"):
            devices.free_memory(self.device)
        return outcome

    def _brought_to_device(self) -> Snapshot:
        if self.device == "cuda":
            source.execute(source.moving_model(self.step), self.step)
        return Snapshot(self.step.stateful, copy_weights=self.step.has("step"))

    def _stand_in(self, packed: bytes) -> Step:
        if self.device == "cuda" and self._snapshot:  # the GPU may have room for only one model
            self._snapshot = None
            move_to("cpu", self.step.stateful)
            devices.free_memory(self.device)
        with self.redirected():
            own = {own_name(n): x for n, x in enumerate(tensors_of(self.step.without_batch()))}
            step = assemble({**self.step.batch, **unpack(packed, own)})
        step = replace(step, runs_compiled=self.step.runs_compiled)
        if self.device == "cuda":
            source.execute(source.moving_model(step), step)
        return step


@dataclass
class _Run:
    loaded: LoadedStep
    step: Step
    trial: Trial
    violations: list[TracedViolation] = field(default_factory=list)
    failing: FailingCall | None = None
    counters: dict[str, int] = field(default_factory=dict)

    def outcome(self) -> Outcome:
        trial, step, device = self.trial, self.step, self.loaded.device
        self.modules, is_guarded = step.modules(), trial.conditions.guard
        # A `badbatch.guard()` in the model would raise before the value could be traced.
        watch = Watch(
            self.loaded.rules, self._on_violation, self.modules, self._patched, overrules=True
        )
        backward = step.backward or step.has("step")
        self.trace = Trace(trial, watch, _weights(step.model), backward, self.loaded.needs_compiler)
        self.trace.work_limit.bytes_left = self.loaded.weights_that_fit
        if trial.question == ListViolations() and device == "cpu":
            self.trace.work_limit.elements_left = whole_run_elements()
        interprets = trial.conditions.interprets or device == "cpu"
        noting = self._note if is_guarded else None
        kernels = KernelLaunches(interprets, self.trace, watch.site, noting)
        source.execute(source.preparing(step, device, trial.conditions.seed), step)
        lines = source.calling(step, device, self.loaded.written_for_cpu)
        before, batch, error, finished = _generators(device), None, None, False
        try:
            with self.trace if is_guarded else contextlib.nullcontext():
                batch = cut(self._batch_tree(), trial.plan, self._place).value
                self.trace.end_batching()
                guard = watch.active() if is_guarded else contextlib.nullcontext()
                with self.loaded.redirected(), guard, contextlib.ExitStack() as patched:
                    patched.enter_context(launches.handled_by(kernels.launch, interprets))
                    patched.enter_context(self.trace.last_call.watching_functions())
                    for patch in trial.patches:
                        patched.enter_context(patch.around(step.model))
                    if trial.question == ListCounters():
                        patched.enter_context(noting_counters(step.model, self.counters))
                    source.execute(lines, step, batch)
            finished = True
        except _Unrepairable:
            pass
        except OutOfReach:
            finished = self.trace.work_limit.bytes_left < 0  # that is as far as any run gets
        except (Exception, SystemExit) as caught:
            error = caught
        lasting = devices.lasting_error(device)
        raised = self._raised(error or lasting, lasting, built=batch is not None)
        kind = error_texts.kind_of(raised.failure.message) if raised else None
        # An extension may have a context of its own, and a CPU has no device to ask.
        may_last = kind is not None and (
            kind.kills_context or (device == "cpu" and not kind.is_survivable)
        )
        needs_restart = bool(lasting) or may_last
        after = before if needs_restart else _generators(device)
        outcome = Outcome(
            tuple(self.violations),
            raised,
            finished=finished and not raised,
            was_cut_short=self.trace.work_limit.elements_left < 0,
            needs_restart=needs_restart,
            read=frozenset(self.trace.read),
            work=self.trace.work,
            operators=self.trace.operators,
            elements=self.trace.elements,
            counters=self.counters,
            draws=0 if after == before else hash(after),
            launched_triton=kernels.count > 0,
            listing=self.failing.listing(self.loaded.rules) if self.failing else None,
            sources=tuple(imported_sources()) if trial.question == ListOperators() else (),
        )
        if needs_restart:  # on a dead device, freeing a tensor can abort the process
            self.loaded.remains = self, error, batch
        else:  # both lie on reference cycles, and would hold the step's memory into the next trial
            del error, self.trace
        return _with_statements(outcome)

    def _batch_tree(self) -> Node:
        """Returns the batch to cut: the job's own, unless a stand-in has brought one."""
        is_jobs = self.step.batch["inputs"] is self.loaded.step.batch["inputs"]
        return self.loaded.root if is_jobs else self.step.batch_tree()

    def _place(self, leaf: Node) -> Any:
        value = self.loaded.placed(leaf)
        self.trace.add_leaf(replace(leaf, value=value))
        return value

    def _patched(self, call: Call) -> Call:
        if isinstance(call.operator, internals.Operator):
            for patch in self.trial.patches:
                call = patch.before_check(call)
        return whole_if_long(call, self.trace)

    def _on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        is_forgiven = any(patch.forgives(violation.failure) for patch in self.trial.patches)
        if self._has_room_for(violation) and not is_forgiven:
            with unobserved():
                self._note(self.trace.traced(violation, found, call))
                if recording := self.trace.recording:
                    in_backward = internals.running_node() is not None
                    self._keep(call, recording.reading(call), found, in_backward)
        # The device has the last word on a size, unless the call would kill it.
        may_run = violation.kind.is_limit and not must_stop(violation, call)
        if found.repaired is None and not may_run:
            raise _Unrepairable
        return True

    def _has_room_for(self, violation: Violation) -> bool:
        most = MAX_LISTED_VIOLATIONS if self.trial.question == ListViolations() else MAX_VIOLATIONS
        met = (traced.violation.failure for traced in self.violations)
        return len(self.violations) < most or violation.failure not in met

    def _note(self, traced: TracedViolation) -> None:
        if self._has_room_for(traced.violation):
            self.violations.append(traced)
        if self.trial.question == TellEarly() and len(self.violations) == 1:
            self.loaded.tell_early(Outcome(tuple(self.violations), is_early=True))
            if self.loaded.device == "cpu":
                self.trace.work_limit.elements_left = ELEMENTS_AFTER_VIOLATION

    def _raised(
        self, error: BaseException | None, lasting: Exception | None, built: bool
    ) -> TracedFailure | None:
        if error is None or self._is_refused_size(error):
            return None
        # cuBLAS and cuDNN report a status of their own for an assert that came before them.
        message = str(lasting or error)[:MAX_MESSAGE]
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        site, op = site_of(frames, self.modules), None
        in_backward = any(
            frame.f_code.co_filename.startswith(_AUTOGRAD)
            and frame.f_code.co_name in ("backward", "grad")
            for frame, _ in frames
        )
        if (refused := self.trace.refused) and refused.error is error:
            # Otherwise the traceback's site stands, as it does with the guard off.
            op, site = refused.call.name, refused.site if in_backward else site
            self._keep(refused.call, refused.operation, None, in_backward)
        name = type(error).__name__
        ran_out = isinstance(error, MemoryError)
        kind = Kind.OUT_OF_MEMORY if ran_out else error_texts.kind_of(message) or name
        if kind == Kind.OUT_OF_MEMORY:  # which allocation is one too many moves with the size
            failure = Failure(kind, message=message)
        else:
            failure = Failure(
                kind if built else Kind.INVALID_BATCH, op, site.module, site.line, message
            )
        file = frames[0][0].f_code.co_filename
        may_be_ours = built and not op and kind == name  # no operator or device has claimed it
        refusal = guest.refusal_behind(error) if may_be_ours else None
        return TracedFailure(
            failure,
            name,
            by_torch=bool(op) or file.startswith(_TORCH) or not built,
            nan_origin=self.trace.nans.latest,
            site=site,
            in_backward=in_backward,
            by_compiler=internals.is_compiler_file(file),
            by_system=isinstance(error, OSError),
            call=self.trace.last_call.behind(error),
            own_place=own_errors.place_of_own(error) if may_be_ours else None,
            refusal=str(refusal) if refusal else None,
            globals_read=own_errors.globals_behind(error),
            masked_read=own_errors.masked_behind(error),
        )

    def _is_refused_size(self, error: BaseException) -> bool:
        """Returns whether the GPU has just refused a call whose violation is already noted."""
        if not (self.violations and self.violations[-1].on_gpu):
            return False
        latest, message = self.violations[-1].violation, str(error)
        return latest.kind.is_limit and any(text in message for text in cuda_texts_of(latest))

    def _keep(
        self, call: Call, operation: Operation | None, found: BadArgument | None, in_backward: bool
    ) -> None:
        """Takes the first failing call from the recording, which has then done its work."""
        recording, self.trace.recording = self.trace.recording, None
        if recording and operation:
            bad = found.tensor if found else None
            offender = None if bad is None else recording.value_of(bad)
            on_gpu = any(each.is_cuda for each in tensors_in((call.args, call.kwargs)))
            needs_views = found is not None and found.kind is Kind.ALIGNMENT_LIMIT
            program = recording.program(operation)
            self.failing = FailingCall(program, offender, on_gpu, in_backward, needs_views)


def _with_statements(outcome: Outcome) -> Outcome:
    lines = [failure.line for failure in outcome.failures[:1]]
    lines += [origin.site.line] if (origin := outcome.nan_origin) and not origin.is_held else []
    return replace(outcome, statements=tuple(map(statement_at, lines)))


def _weights(model: Any) -> dict[int, str]:
    if not isinstance(model, torch.nn.Module):
        return {}
    named = [*model.named_parameters(), *model.named_buffers()]
    return {x.untyped_storage().data_ptr(): name for name, x in named if internals.has_values(x)}


def _generators(device: str) -> tuple[object, ...]:
    states = [torch.get_rng_state()]
    if device == "cuda":
        states.append(torch.cuda.get_rng_state())
    return (
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        *(x.numpy().tobytes() for x in states),
    )
