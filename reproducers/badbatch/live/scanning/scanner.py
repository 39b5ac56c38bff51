"""Watches the steps of a scan, and charges each fault to the batch that is running."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from badbatch.bundle.step.snapshot import Snapshot
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.hooks import operators
from badbatch.hooks.finite import all_finite
from badbatch.hooks.loaders import lost_a_worker
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import stack
from badbatch.hooks.updates import leaves_of
from badbatch.live import host_copies, monitor
from badbatch.live.policy import Policy, StepCall, is_loss
from badbatch.live.scanning import faults, verdicts
from badbatch.live.scanning.learning import Learner
from badbatch.live.scanning.ledger import SKIPPED, Fault, Ledger, LoaderLoop, State
from badbatch.live.scanning.pending import Lineup, Pass, PendingBatch
from badbatch.live.scanning.records import Records
from badbatch.live.scanning.token_files import TokenFiles
from badbatch.live.scopes import at_hand, comes_from_tensors, raised_through
from badbatch.processes import guest
from badbatch.processes.permit import Board

MAX_PASSES = 8  # whose batches the script may still run


class Scanner(Policy):
    def __init__(
        self, ledger: Ledger, on_change: Callable[[Ledger], None], board: Board | None = None
    ) -> None:
        """`board` tells the barrier, if there is one, who may use the network."""
        self.ledger, self._on_change, self._board = ledger, on_change, board
        self.files, self._records = TokenFiles(ledger, on_change), Records(ledger)
        self.learner = Learner() if ledger.is_quick else None
        self.on_first_step: Callable[[LoaderLoop], None] = lambda _: None
        self.control_batch_failed = False  # a batch that passed before has failed
        self._passes: list[Pass] = []  # the one that handed out the latest batch is last
        self._running: list[PendingBatch] = []
        self._is_new_step = False  # a batch has been handed out since the last one began
        self._started: set[LoaderLoop] = set()
        self._buffers: dict[nn.Module, Snapshot] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Marks a block as the data set's own code, which is no step and may use the network."""
        with (
            monitor.paused(),
            self._board.loading() if self._board else contextlib.nullcontext(),
            self.learner.aside() if self.learner else contextlib.nullcontext(),
        ):
            yield

    def clears_without_a_step(self, batch: PendingBatch) -> bool:
        loop, plan = batch.origin.loop, batch.plan
        is_first_look = plan.subjects and not plan.is_probe and len(plan.rows) != loop.short_size
        if not is_first_look:
            return False
        if not loop.limits.admit(batch.origin.flat.leaves(batch.value) or batch.leaves):
            return False
        states, passed = loop.states, int(State.PASSED)
        for position in plan.subjects:
            states[position] = passed
        loop.limits.cleared += len(plan.subjects)
        self._on_change(self.ledger)
        return True

    def tell_in_flight(self, loading: PendingBatch | None = None) -> None:
        """In a careful scan, says at once which batch would be to blame if the process died."""
        if self.ledger.careful_for <= 0 and not self.ledger.round.in_flight:
            return
        self.ledger.careful_for -= loading is not None
        waiting = [x for each in self._passes[-1:] for x in each.waiting if self._is_new_step]
        batches = [loading] if loading else self._running or waiting[-1:]
        self.ledger.round.in_flight = [
            verdicts.in_flight(each, each is loading)
            for each in batches
            if self.ledger.careful_for > 0
        ]
        self._on_change(self.ledger)

    def hand_out(self, batch: PendingBatch) -> None:
        self._end_setup()
        batch.origin.loop.attempt.handed += 1
        others = (each for each in self._passes if each is not batch.origin and each.waiting)
        self._passes = [*others, batch.origin][-MAX_PASSES:]
        batch.origin.waiting.append(batch)
        self._is_new_step = True
        if self.learner:
            self.learner.hand_out(batch)
        self.tell_in_flight()

    def on_next_batch_requested(self, origin: Pass) -> None:
        """Notes that the script asks for another batch. Unless it reads ahead, its step is over."""
        if not origin.reads_ahead:
            self._settle(each for each in self._running if each.origin is origin)
        if self.learner and not origin.loop.limits.is_learning:
            self.learner.close_if_idle()

    def begin(self, arguments: Any, frames: Iterable[FrameType] = ()) -> None:
        """Finds out whether a call with these arguments is the first on a batch."""
        with operators.paused():
            for origin in [each for each in self._passes if each.waiting]:
                if batch := self._batch_in(origin, arguments, frames):
                    self._start(batch)

    def fail(self, fault: Fault) -> None:
        for batch in self._running:
            batch.fault = batch.fault if batch.fault and not fault.is_fatal else fault

    def fail_to_load(self, batch: PendingBatch, error: Exception) -> None:
        if guest.refusal_behind(error) or (lost_a_worker(error) and self.ledger.careful_for <= 0):
            raise error
        batch.fault = faults.of_error(error, is_of_loading=True)
        batch.origin.loop.is_used = True
        verdicts.settle(batch, self.ledger)
        self._on_change(self.ledger)

    def charge(self, error: BaseException, is_fatal: bool) -> bool:
        """Charges an error to the running batch. Returns False if no sample can be at fault."""
        if not can_come_from_a_sample(error):
            # Its step did not get to the end, so a batch with no fault so far is still unchecked.
            self._running = [each for each in self._running if each.fault or each.row_faults]
            return False
        if not host_copies.device_is_dead():
            self.begin((), [frame for frame, _ in raised_through(error)])
        self.fail(faults.of_error(error, is_fatal))
        return any(
            x.plan.subjects or len(x.plan.rows) == x.origin.loop.short_size for x in self._running
        )

    def finish(self) -> None:
        self._settle(self._running)
        if self.learner:
            self.learner.close()

    def restore_buffers(self) -> None:
        """Puts back what the models held when they were first called, such as a running mean."""
        for snapshot in self._buffers.values():
            snapshot.restore()

    def _end_setup(self) -> None:
        if self._board:
            self._board.is_setting_up = False

    def _batch_in(
        self, origin: Pass, arguments: Any, frames: Iterable[FrameType]
    ) -> PendingBatch | None:
        is_latest = origin is self._passes[-1]
        origin.reads_ahead |= len(origin.waiting) > 1
        if is_latest and not origin.reads_ahead:
            return origin.waiting[0]
        # Of two equal batches, the one that is waiting is taken to have begun.
        candidates = [*origin.waiting, *(x for x in self._running if x.origin is origin)]
        everything = (*(x for each in self._passes for x in each.waiting), *self._running)
        lineup = Lineup(candidates, [x for x in everything if x.origin is not origin])
        found = lineup.given_to(arguments)
        if not found and is_latest:
            if not self._is_new_step:  # a prefetching loop has the next batch in a variable too
                candidates.sort(key=lambda each: each not in self._running)
            found = lineup.held_by(frames or (frame for frame, _ in stack()))
        return None if found in self._running else found

    def _start(self, batch: PendingBatch) -> None:
        origin = batch.origin
        # Batches of two loaders share a step if both were handed out before it began.
        self._settle(x for x in self._running if self._is_new_step or x.origin is origin)
        if origin.loop.trains:  # it may have been read ahead, before a whole evaluation
            self._settle(x for x in self._running if x.origin.loop.only_evaluates)
        while (skipped := origin.waiting.popleft()) is not batch:
            skipped.fault = SKIPPED
            verdicts.settle(skipped, self.ledger)
        self._running.append(batch)
        origin.running, origin.loop.is_used, self._is_new_step = batch, True, False
        self.tell_in_flight()
        if origin.loop not in self._started:
            self._started.add(origin.loop)
            self.on_first_step(origin.loop)

    def _settle(self, batches: Iterable[PendingBatch]) -> None:
        for batch in list(batches):
            self._running.remove(batch)
            batch.origin.running = None
            is_whole = len(batch.plan.rows) != batch.origin.loop.short_size
            verdicts.settle(batch, self.ledger)
            if self.learner:
                self.learner.settle(batch)
            if batch.plan.is_control and is_whole and batch.fault:
                self.control_batch_failed = True
            if (batch.fault or batch.row_faults) and not host_copies.device_is_dead():
                self.restore_buffers()
            self._on_change(self.ledger)

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        if next(call.module.parameters(), None) is not None:
            if self.files.is_in_use:
                self._end_setup()
            self.begin((call.args, call.kwargs))
            self.keep_buffers(call.module)
            for batch in self._running if call.trains else ():
                batch.origin.loop.trains = True
        return run()

    def keep_buffers(self, model: nn.Module) -> None:
        if model not in self._buffers:
            self._buffers[model] = Snapshot.of_buffers(model)

    def on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        """Notes the fault, and has the call repaired so that the step goes on."""
        if violation.doubtful:
            return False
        if not monitor.is_in_step():
            self.begin(call.args)
        if violation.kind.is_limit:
            text = f"No sample is to blame for this: {str(violation).splitlines()[0]}"
            self.ledger.faults[text] = None
            return False
        if not self._running:
            fault = faults.of_violation(violation, None, violation.value)
            self.ledger.strays.setdefault(fault.rule, fault)
            follower = self.files if self.files.is_in_use else self._records
            if is_named := follower.takes(violation, found):
                self.ledger.strays[fault.rule] = None
                self._on_change(self.ledger)
            return (is_named or self.files.is_in_use) and found.repaired is not None
        with operators.paused():
            self._locate(violation, found)
        return found.repaired is not None

    def _locate(self, violation: Violation, found: BadArgument) -> None:
        for batch in self._running:
            if found.tensor is None or found.bad is None:
                break
            if path := batch.path_of(found.tensor):
                own, rows = batch.tensors[path], batch.plan.rows
                # A transposed tensor can have the same values in the same order only by chance.
                if batch.origin.stacks_rows and own.shape[:1] == (len(rows),):
                    is_bad = found.bad.reshape(own.shape).cpu()
                    for row, fault in faults.of_rows(violation, path, own, is_bad).items():
                        batch.row_faults.setdefault(rows[row], fault)
                else:
                    fault = faults.of_violation(violation, f"a value of {path}", violation.value)
                    batch.fault = batch.fault or fault
                return
        self.fail(faults.of_violation(violation, None, violation.value))

    def on_operator(self, call: Call) -> Callable[[Any], None] | None:
        return self._on_loss if is_loss(call) else None

    def _on_loss(self, loss: Any) -> None:
        """Checks a loss that no backward pass will get, as in validation."""
        is_scalar = torch.is_tensor(loss) and loss.ndim == 0  # else the script may yet mask it
        if is_scalar and not (loss.requires_grad or all_finite([loss])):
            self.fail(faults.of_non_finite("the loss is"))

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        self.begin(())
        for batch in self._running:
            batch.origin.loop.trains = True
        self._end_setup()
        if not all_finite(roots):
            self.fail(faults.of_non_finite("the loss is"))
        # A reentrant checkpoint hides its weights from the graph.
        leaves = [*leaves_of(roots), *(x for model in self._buffers for x in model.parameters())]
        run()
        if not (_were_finite(leaves) or _scales_its_loss()):
            self.fail(faults.of_non_finite("the gradients are"))


def can_come_from_a_sample(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError) or guest.refusal_behind(error):
        return False
    return comes_from_tensors(error) or isinstance(error, LookupError | TypeError | AttributeError)


def _were_finite(leaves: Iterable[torch.Tensor]) -> bool:
    """Returns whether the gradients are finite, and leaves zeros in their place.

    A script may then clip, scale or log them, and an update that it computes itself does nothing.
    """
    gradients = [*{id(x): x.grad for x in leaves if x.grad is not None}.values()]
    is_finite = all_finite(gradients)
    for gradient in gradients:
        gradient.detach().zero_()
    return is_finite


def _scales_its_loss() -> bool:
    """Returns whether a `GradScaler` is at work, whose first gradients are meant to overflow."""
    scalers = at_hand((x for x, _ in stack()), lambda x: issubclass(type(x), torch.GradScaler))
    return any(scaler.is_enabled() for scaler in scalers)
