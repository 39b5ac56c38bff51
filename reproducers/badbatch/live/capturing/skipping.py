"""`--bad-steps skip`: lets a job go on as if a bad batch had not been there.

No call is left out, so no rank waits for another in vain. A call that breaks a rule runs on safe
values, the ranks agree before backward, and backward then adds zeros. Gradients that turn out not
finite are already mixed with those of earlier batches, so there the whole update is left out.
"""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import nn

from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Breach
from badbatch.hooks import internals, operators, updates
from badbatch.hooks.finite import all_finite
from badbatch.hooks.operators import Call
from badbatch.hooks.schedules import Schedules
from badbatch.integrations import sharding
from badbatch.live import host_copies
from badbatch.live.capturing import ranks
from badbatch.live.capturing.bad_step import GRADIENTS_ARE_NOT_FINITE, LOSS_IS_NOT_FINITE, BadStep
from badbatch.live.capturing.deferral import Deferral
from badbatch.live.capturing.logbook import Logbook
from badbatch.live.capturing.passes import Passes, Phase, scalar_loss
from badbatch.live.capturing.recorder import RecordedStep, Recorder, is_plain_pass
from badbatch.live.capturing.undoing import Calls, Draws, TrainedModel, why_no_optimizer_will_do
from badbatch.live.capturing.writing import say
from badbatch.live.policy import Policy, StepCall

MAX_CALLS = 16  # that may follow a repair before backward does
MAX_SAME_DRAWS = 2  # skips in a row that get the same random numbers, which may be the fault


@dataclass
class _Update:
    """The passes whose gradients one update uses."""

    calls: Calls = field(default_factory=Calls)
    passes: int = 0  # that were not skipped
    has_skip: bool = False
    is_withheld: bool | None = None  # once an optimizer has stepped


@dataclass
class Skipper(Policy):
    recorder: Recorder
    passes: Passes
    deferral: Deferral
    logbook: Logbook
    is_on: Callable[[], bool]
    stop: Callable[[BadStep], NoReturn]
    count: int = 0
    _patches: contextlib.ExitStack | None = None  # once the script has defined its schedulers
    _streak: tuple[Draws, int] = ((), 0)  # of the latest skips, and how many have had them
    _calls: Calls = field(default_factory=Calls)  # that the next backward pass belongs to
    _repaired: BadStep | None = None
    _is_bad: bool | None = None  # of those calls, once a backward pass has begun
    _update: _Update = field(default_factory=_Update)
    _schedules: Schedules = field(default_factory=Schedules)
    _models: MutableMapping[nn.Module, TrainedModel] = field(default_factory=WeakKeyDictionary)
    _optimizers: set[type] = field(default_factory=set)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            yield
        finally:
            patches, self._patches = self._patches, None
            if patches:
                patches.close()

    def unsettled(self) -> BadStep | None:
        """Returns a broken rule that neither a backward pass nor an update has dealt with."""
        is_pending = self._repaired or self.deferral.has_unread
        return self._found() if is_pending and not host_copies.device_is_dead() else None

    def refuse_unseen_update(self) -> None:
        if self._update.has_skip and not self.passes.updates:
            self._update = _Update()
            raise RuntimeError(
                "badbatch has left out this step's gradients, and cannot withhold its update. "
                "Call the optimizer within `badbatch.capture`."
            )

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        if not (call.trains and is_plain_pass()):
            return run()
        if not isinstance(step := self.recorder.current, RecordedStep):
            if self.is_on() and ranks.trains_in_lockstep(call.module):  # they would wait for ever
                raise RuntimeError(
                    "badbatch could not record a step, so its ranks cannot skip one."
                )
            return run()
        if self._is_bad is not None:
            self._calls, self._is_bad = Calls(), None
        if self._update.is_withheld is not None:
            self._update, self._schedules.is_holding = _Update(), False
        if not self.is_on():
            return run()
        if self._calls.count > MAX_CALLS:
            self._refuse(self._found(), "no backward pass has followed it")
            self._calls = Calls()
        if (model := self._models.get(call.module)) is None:
            model = self._models[call.module] = TrainedModel(call.module)
        if (writes := model.writes) != model.first_writes and not self.passes.updates:
            self._calls.obstacle = "the weights change where no optimizer is seen to step"
        for calls in (self._calls, self._update.calls):
            calls.add(step, model.is_shared)
        updates_before, output = self.passes.updates, run()
        if model.writes != writes and self.passes.updates == updates_before:
            self._calls.obstacle = self._update.calls.obstacle = "the model writes to its weights"
        return output

    def on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        if not self.is_on() or violation.doubtful or violation.kind.is_limit:
            return False
        if self.passes.phase is Phase.OTHER or not self._calls.steps:
            return False
        if found.repaired is None:
            say("this step cannot be skipped, since no value would make the call valid.")
            return False
        if self._repaired is None:
            step = (self.recorder.steps or self._calls.steps)[-1]
            self._repaired = BadStep(step, (), Breach(violation, found, call))
        return True

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        if not (self.is_on() or self._is_bad) or not self._calls.steps:
            run()
            return
        is_first, bad = self._is_bad is None, None
        if is_first:
            bad = self._found(roots)
            self._is_bad = self._calls.agree(bad is not None)
        if not self._is_bad:
            self._update.passes += is_first
            run()
            return
        if is_first:
            self._refuse(bad, self._why_lasting(self._calls))
        self._update.has_skip = True
        # A reentrant checkpoint hides its weights from the graph.
        with updates.zero_gradients([*updates.leaves_of(roots), *self._calls.weights]):
            run()
        self._repaired = None
        self.deferral.read()  # backward has met the same values
        if is_first:
            self._undo(self._calls, bad)

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        update = self._update
        self._optimizers.add(type(optimizer))
        if not (update.calls.steps and (self.is_on() or update.has_skip)):
            return
        if internals.running_node() is not None:  # each weight has an optimizer of its own
            update.is_withheld = bool(self._is_bad)
        elif update.is_withheld is None:
            update.is_withheld = self._withholds(optimizer)
            if self._patches is None:
                self._patches = contextlib.ExitStack()
                self._patches.enter_context(self._schedules.active())
            self._schedules.updates += 1
            self._schedules.is_holding = update.is_withheld
        if update.is_withheld:
            updates.withhold(optimizer)
        else:
            self._streak = (), 0

    def _withholds(self, optimizer: torch.optim.Optimizer) -> bool:
        update, calls = self._update, self._update.calls
        weights = {id(x): x for x in (*updates.weights_of(optimizer), *calls.weights)}.values()
        gradients = [x.grad for x in weights if x.is_leaf and x.grad is not None]
        # A scaler has checked the gradients of a fused optimizer, which skips the update itself.
        are_finite = hasattr(optimizer, "found_inf") or all_finite(gradients)
        bad, passes = self._found(), self.passes.take()
        if not calls.agree(bad is not None or not are_finite):
            return update.has_skip and not calls.agree(_any_nonzero(gradients))
        if bad is None:
            others = f", so its {update.passes} batches are left out" if update.passes > 1 else ""
            step = passes[0].plain.step if passes else calls.steps[-1]
            bad = BadStep(step, passes, cause=GRADIENTS_ARE_NOT_FINITE + others)
        self._refuse(bad, self._why_lasting(calls))
        for gradient in gradients:
            gradient.detach().zero_()
        self._undo(calls, bad if self._is_to_tell(bad, calls) else None)
        return True

    def _found(self, roots: list[torch.Tensor] | None = None) -> BadStep | None:
        """Returns what is wrong on this rank, after one wait for the device."""
        self.deferral.send()
        loss = scalar_loss(roots or [])
        is_finite = all_finite([loss])
        passes = [*filter(None, [self.passes.latest])]
        (bad, self._repaired), late = (self._repaired, None), self.deferral.read()
        if bad := bad or late:
            bad.passes = passes
        elif not is_finite:
            step = passes[0].plain.step if passes else self._calls.steps[-1]
            bad = BadStep(step, passes, cause=LOSS_IS_NOT_FINITE)
        return bad

    def _is_to_tell(self, bad: BadStep, calls: Calls) -> bool:
        """Returns whether this rank's batch spoiled the gradients. If none did, rank 0 reports."""
        if not calls.is_shared:
            return True
        is_own = bool(bad.breach or bad.choice(self.recorder).blame)
        return is_own if calls.agree(is_own) else ranks.rank() == "0"

    def _undo(self, calls: Calls, bad: BadStep | None) -> None:
        draws, (earlier, count) = calls.draws, self._streak
        self.count, self._streak = self.count + 1, (draws, count + 1 if draws == earlier else 1)
        if bad:
            with self.recorder.stepping_aside():
                self.logbook.add(bad, "skipped")
        self.passes.take()
        calls.undo(with_draws=self._streak[1] <= MAX_SAME_DRAWS)

    def _refuse(self, bad: BadStep | None, reason: str | None) -> None:
        if bad and reason:
            say(f"{bad.step.name} cannot be skipped, since {reason}.")
            self.stop(bad)

    def _why_lasting(self, calls: Calls) -> str | None:
        return calls.why_lasting() or why_no_optimizer_will_do(self._optimizers)


def _any_nonzero(gradients: list[torch.Tensor]) -> bool:
    with torch.no_grad(), operators.paused():
        own = map(sharding.local, gradients)
        return any((x._values() if x.is_sparse else x).any() for x in own)
