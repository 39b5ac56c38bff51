"""What a trial process does: put the model back, cut the batch, run the step, say what happened."""

import contextlib
import os
import pickle
import random
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from badbatch import internals
from badbatch.axes.cut import cut
from badbatch.axes.tree import Node, parse
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.load import assemble
from badbatch.bundle.packing import unpack
from badbatch.bundle.sources import imported_sources
from badbatch.bundle.state import Snapshot
from badbatch.bundle.step import seed_everything
from badbatch.failure import Failure
from badbatch.guards.table import Breach, Rule
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Call, Watch
from badbatch.replay import device as devices
from badbatch.replay.device import SURVIVABLE, error_kind, lasting_error
from badbatch.replay.outcome import Offence, OperatorCall, Outcome, Raised, Trial
from badbatch.replay.placement import host_leaves, move_model, moved_leaf
from badbatch.replay.trace import Trace
from badbatch.sites import site_of

MAX_OFFENCES = 64  # a loop over rows can break one rule thousands of times
MAX_MESSAGE = 2000
MAX_FLOATS, MAX_INTEGERS = 64, 4096  # larger arguments of a failing call lose their values
UNBUILDABLE = "invalid_batch"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_AUTOGRAD = os.path.dirname(torch.autograd.__file__) + os.sep


class _Unrepairable(BaseException):
    """Ends a run at a violation that cannot be repaired. The user's `except` must not catch it."""


class Subject:
    """A bundle on its device, ready for any number of trials."""

    def __init__(self, bundle: Bundle, device: torch.device, rules: Sequence[Rule]) -> None:
        self.bundle, self.device, self.rules = bundle, device, rules
        self.root = parse(bundle.batch, bundle.calling == "args")
        self._on_host, self._attributes = host_leaves(bundle, self.root), bundle.gpu_attributes()
        devices.start(device)
        move_model(bundle, device, self._attributes)
        self._snapshot = Snapshot(bundle.stateful, copy_weights=bool(bundle.stored.get("step")))
        self._redirect = bundle.redirect
        self._redirect.target = device
        self._every_call = self._redirect.used

    def run(self, trial: Trial) -> Outcome:
        """Redirecting every call has a price, so it starts once the code has asked for CUDA."""
        outcome = self._attempt(trial)
        misplaced = outcome.raised and devices.is_misplaced(outcome.raised.failure.message)
        if (misplaced or self._redirect.used) and not (self._every_call or outcome.spoiled):
            self._every_call = True
            outcome = self._attempt(trial)
        return replace(outcome, redirected=self._redirect.used)

    def placed(self, leaf: Node) -> Any:
        return leaf.value if leaf.path in self._on_host else moved_leaf(leaf.value, self.device)

    def redirected(self) -> contextlib.AbstractContextManager[None]:
        return self._redirect.active(self._every_call)

    def _attempt(self, trial: Trial) -> Outcome:
        outcome = _Run(self, self._bundle_for(trial), trial).outcome()
        if outcome.spoiled or not self._snapshot.restore():
            return replace(outcome, spoiled=True)
        if outcome.raised and outcome.raised.failure.kind == "out_of_memory":
            devices.free_memory(self.device)
        return outcome

    def _bundle_for(self, trial: Trial) -> Bundle:
        if not trial.stand_in:
            return self.bundle
        with self.redirected():
            bundle = assemble({**unpack(trial.stand_in), **self.bundle.batch})
        move_model(bundle, self.device, self._attributes)
        return bundle


@dataclass
class _Run:
    subject: Subject
    bundle: Bundle
    trial: Trial
    offences: list[Offence] = field(default_factory=list)
    call: OperatorCall | None = None

    def outcome(self) -> Outcome:
        trial, stored, device = self.trial, self.bundle.stored, self.subject.device
        self.modules = self.bundle.modules()
        watch = Watch(self.subject.rules, self._on_violation, self.modules)
        backward = bool(stored.get("backward") or stored.get("step"))
        self.trace = Trace(trial.plan, watch, _weights(self.bundle), trial.trace_nan, backward)
        _seed(trial.seed, stored, device)
        before, batch, error, finished = _generators(device), None, None, False
        try:
            with self.trace if trial.guard else contextlib.nullcontext():
                batch = cut(self.subject.root, trial.plan, self._place).value
                self.trace.read.clear()
                guard = watch.active() if trial.guard else contextlib.nullcontext()
                with self.subject.redirected(), guard:
                    self.bundle.run(batch, device)
            finished = True
        except _Unrepairable:
            pass
        except (Exception, SystemExit) as caught:
            error = caught
        lasting = lasting_error(device)
        raised = self._raised(error or lasting, lasting, built=batch is not None)
        kind = error_kind(raised.failure.message) if raised else None
        # On a CPU nothing can be asked whether an extension's device error will last.
        spoiled = bool(lasting) or (device.type == "cpu" and kind not in (None, *SURVIVABLE))
        after = before if spoiled else _generators(device)
        outcome = Outcome(
            tuple(self.offences),
            raised,
            finished=finished and not raised,
            spoiled=spoiled,
            read=frozenset(self.trace.read),
            work=self.trace.work,
            draws=0 if after == before else hash(after),
            call=self.call,
            sources=tuple(imported_sources()) if trial.describe else (),
        )
        # Both lie on reference cycles, and would hold the step's memory into the next trial.
        del error, self.trace
        return outcome

    def _place(self, leaf: Node) -> Any:
        value = self.subject.placed(leaf)
        self.trace.add_leaf(replace(leaf, value=value))
        return value

    def _on_violation(self, violation: Violation, breach: Breach, call: Call) -> bool:
        met = [offence.violation.failure for offence in self.offences]
        if len(met) < MAX_OFFENCES or violation.failure not in met:
            with internals.unobserved():
                self.offences.append(self.trace.offence(violation, breach))
                self._keep(call, breach.tensor)
        only_cuda_minds = violation.kind.endswith("_limit") and self.subject.device.type == "cpu"
        if breach.repaired is None and not only_cuda_minds:
            raise _Unrepairable
        return True

    def _raised(
        self, error: BaseException | None, lasting: Exception | None, built: bool
    ) -> Raised | None:
        if error is None:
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
        if self.trace.refused and self.trace.refused[2] is error:
            call, forward_site, _ = self.trace.refused
            # Otherwise the traceback's site stands, as it does with the guard off.
            op, site = call.name, forward_site if in_backward else site
            if not lasting:
                self._keep(call, None)
        name = type(error).__name__
        kind = "out_of_memory" if isinstance(error, MemoryError) else error_kind(message) or name
        if kind == "out_of_memory":  # which allocation is one too many moves with the size
            where = f"\n(in {site.module})" if message and site.module else ""
            failure = Failure(kind, message=message + where)
        else:
            failure = Failure(kind if built else UNBUILDABLE, op, site.module, site.line, message)
        by_torch = bool(op) or frames[0][0].f_code.co_filename.startswith(_TORCH)
        return Raised(failure, name, by_torch or not built, self.trace.last_birth, in_backward)

    def _keep(self, call: Call, offender: torch.Tensor | None) -> None:
        def portable(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(portable, value)]
            if not isinstance(value, torch.Tensor):
                return None if isinstance(value, torch.Generator) else value
            most = MAX_FLOATS if value.is_floating_point() else MAX_INTEGERS
            if value is offender or value.numel() <= most:
                return value.detach().cpu().clone()
            return torch.empty(value.shape, dtype=value.dtype, device="meta")

        if self.trial.describe and not self.call:
            kwargs = {name: portable(value) for name, value in call.kwargs.items()}
            self.call = OperatorCall(str(call.operator), tuple(map(portable, call.args)), kwargs)


def _seed(seed: int | None, stored: Mapping[str, Any], device: torch.device) -> None:
    """Without a seed, the generators start from the states that the bundle holds."""
    states = stored if seed is None else {}
    seed_everything(seed or 0, states.get("rng_state"))
    if device.type == "cuda" and states.get("cuda_rng_state") is not None:
        torch.cuda.set_rng_state(states["cuda_rng_state"][-16:].clone(), device)


def _weights(bundle: Bundle) -> dict[int, str]:
    if not isinstance(bundle.model, torch.nn.Module):
        return {}
    named = [*bundle.model.named_parameters(), *bundle.model.named_buffers()]
    return {x.untyped_storage().data_ptr(): name for name, x in named if internals.has_values(x)}


def _generators(device: torch.device) -> tuple[object, ...]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return (
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        *(x.numpy().tobytes() for x in states),
    )
