"""Turns the hooks into events, and tells them to its policies. `policy` lists the events.

The patches of torch are shared: the first monitor installs them, and the last takes them out. A
monitor follows the thread that enters it, as torch's own dispatch keys do.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch import nn

from badbatch.bundle.wrappers import unwrapped
from badbatch.guards.block import must_stop
from badbatch.guards.select import rules_for
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import RangeTaker, Watch
from badbatch.hooks import (
    compiling,
    internals,
    loaders,
    mapped_files,
    module_calls,
    operators,
    updates,
)
from badbatch.hooks.operators import Call
from badbatch.integrations.offers import LoadedBatch
from badbatch.live import compiled_calls, compiled_graphs
from badbatch.live.policy import LOSSES, Policy, StepCall

T = TypeVar("T")


class Mode(Enum):
    WATCH = auto()  # the script runs as it would alone
    GUARD = auto()  # each call is checked too, and one that would kill the device raises instead
    REHEARSE = auto()  # as well, no optimizer changes a weight, and compiled code runs eagerly


_STEPPING = ContextVar[tuple["Monitor", ...]]("stepping", default=())  # those within a step
_IS_DEAF = ContextVar("is_deaf", default=False)  # no monitor needs the rest of this step's modules
_IS_PAUSED = ContextVar("is_paused", default=False)

_active: tuple["Monitor", ...] = ()
_before_module: list[Callable[[nn.Module], None]] = []
_PATCHES, _LOCK = contextlib.ExitStack(), threading.Lock()


class Monitor:
    def __init__(
        self,
        policies: Sequence[Policy],
        mode: Mode,
        model: nn.Module | None = None,
        ranges: RangeTaker | None = None,
    ) -> None:
        """With `model`, only a call of that or of a part of it is a step."""
        self.policies, self._mode, self._ranges = policies, mode, ranges
        self.violations = 0
        self._parts = None if model is None else weakref.WeakSet(model.modules())
        self._owner = (0, 0)  # its process and its thread

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._owner = _here()
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(_counted(self))
            _IS_DEAF.set(False)  # a step of another monitor may be running
            if self.is_guarding:
                # Noting each operator's site would slow every step, and a replay finds it anyway.
                watch = Watch(rules_for(None, None), self._on_violation, places_backward=False)
                watch.ranges = self._ranges
                hooks.enter_context(watch.active())
            hooks.enter_context(operators.listening(_operators(self._mode), self._on_operator))
            if self._mode is Mode.REHEARSE:
                hooks.enter_context(updates.withheld())
                hooks.enter_context(compiling.running_eagerly())  # no rule sees into fused kernels
            yield

    @property
    def is_here(self) -> bool:
        """Whether it follows the running code. Loader workers and `DataParallel` run elsewhere."""
        return self._owner == _here() and not is_paused()

    @property
    def is_guarding(self) -> bool:
        return self._mode is not Mode.WATCH

    def step_of_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepCall | None:
        """Returns the step that this call begins, if it begins one."""
        if self in _STEPPING.get():
            for policy in self.policies:
                policy.on_layer()
            _IS_DEAF.set(all(x in _STEPPING.get() for x in _active if x.is_here))
            return None
        with contextlib.suppress(Exception):  # a module that cannot be looked into must still run
            if not _is_criterion(module, args) and self._follows(module):
                return StepCall(module, args, kwargs)
        return None

    def step_of_compiled(self, describe: compiled_calls.Describe) -> StepCall | None:
        if self._mode is Mode.REHEARSE or self in _STEPPING.get():
            return None
        with contextlib.suppress(Exception):
            if (described := describe()) and self._follows(described[1]):
                compiled, model, inputs = described
                return StepCall(model, (inputs,), {}, compiled)
        return None

    def run_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        def forward() -> Any:
            # A rehearsal also wants the losses that a model computes itself. All else spares them.
            with contextlib.nullcontext() if self._mode is Mode.REHEARSE else operators.unheard():
                return run()

        with _set(_STEPPING, (*_STEPPING.get(), self)), _set(_IS_DEAF, False):
            return _nested([functools.partial(x.on_step, call) for x in self.policies], forward)

    def _follows(self, module: nn.Module) -> bool:
        is_recomputed = internals.running_node() is not None  # by a checkpoint, in backward
        is_in_loader = torch.utils.data.get_worker_info() is not None
        is_watched = self._parts is None or unwrapped(module) in self._parts
        return is_watched and not (is_recomputed or is_in_loader)

    def _on_operator(self, call: Call) -> Callable[[Any], object] | None:
        if not self.is_here:
            return None
        endings = [ending for x in self.policies if (ending := x.on_operator(call))]
        return lambda result: [ending(result) for ending in endings]

    def _on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        # Backward on CUDA has threads of its own, so any thread of this process counts.
        policies = self.policies if os.getpid() == self._owner[0] and not is_paused() else ()
        self.violations += 1
        is_repaired = any(policy.on_violation(violation, found, call) for policy in policies)
        if not is_repaired and must_stop(violation, call):
            raise violation
        return is_repaired


def paused() -> contextlib.AbstractContextManager[None]:
    """Hides a block from every policy: a step that we run again, or a data set's own code."""
    return _set(_IS_PAUSED, True)


@contextlib.contextmanager
def before_each_module(listener: Callable[[nn.Module], None]) -> Iterator[None]:
    """Tells of each call in any thread, in time for a monitor to be entered for it."""
    _before_module.append(listener)
    try:
        yield
    finally:
        _before_module.remove(listener)


def is_paused() -> bool:
    return _IS_PAUSED.get()


def is_in_step() -> bool:
    return bool(_STEPPING.get())


@contextlib.contextmanager
def _counted(monitor: Monitor) -> Iterator[None]:
    global _active
    with _LOCK:
        if not _active:
            _PATCHES.enter_context(module_calls.wrapping(_on_module_call, _IS_DEAF.get))
            _PATCHES.enter_context(compiling.wrapping(_on_compile))
            guarding = functools.partial(compiled_graphs.guarding, _violations_here)
            _PATCHES.enter_context(compiling.wrapping_graphs(guarding))
            _PATCHES.enter_context(loaders.watching(_on_batch))
            _PATCHES.enter_context(mapped_files.remembering())
            _PATCHES.enter_context(updates.wrapping_backward(_on_backward))
            _PATCHES.enter_context(updates.before_each(_on_update))
        _active = (*_active, monitor)
    try:
        yield
    finally:
        with _LOCK:
            _active = tuple(each for each in _active if each is not monitor)
            if not _active:
                _PATCHES.close()


def _on_module_call(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], T]
) -> T:
    for listener in _before_module:
        listener(module)
    for monitor in _active:
        if monitor.is_here and (call := monitor.step_of_module(module, args, kwargs)):
            run = functools.partial(monitor.run_step, call, run)
    return run()


def _on_compile(original: Any, compiled: Any) -> Any:
    return compiled_calls.wrapped(original, compiled, _on_compiled_call)


def _on_compiled_call(describe: compiled_calls.Describe, run: Callable[[], T]) -> T:
    for monitor in _active:
        if monitor.is_here and (call := monitor.step_of_compiled(describe)):
            run = functools.partial(monitor.run_step, call, run)
    return run()


def _on_batch(batch: LoadedBatch) -> None:
    for monitor in () if is_paused() else _active:  # any thread may prefetch
        for policy in monitor.policies:
            policy.on_batch(batch)


def _on_backward(roots: list[torch.Tensor], run: Callable[[], None]) -> None:
    def backward() -> None:
        with operators.unheard():  # no policy needs its operators, and the guard still gets them
            run()

    _nested([functools.partial(x.on_backward, roots) for x in _policies_here()], backward)


def _on_update(optimizer: torch.optim.Optimizer) -> None:
    for policy in _policies_here():
        policy.on_update(optimizer)


def _violations_here() -> int | None:
    return next((x.violations for x in _active if x.is_here and x.is_guarding), None)


def _policies_here() -> list[Policy]:
    return [policy for monitor in _active if monitor.is_here for policy in monitor.policies]


def _nested(wrappers: Sequence[Callable[[Callable[[], T]], T]], run: Callable[[], T]) -> T:
    """Calls the first wrapper with a function that calls the second, and so on down to `run`."""
    for wrapper in reversed(wrappers):
        run = functools.partial(wrapper, run)
    return run()


@contextlib.contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.cache
def _operators(mode: Mode) -> frozenset[internals.Operator]:
    rules = () if mode is Mode.REHEARSE else rules_for(None, None)
    ruled = (name for rule in rules for name in rule.operators if ":" not in name)
    return frozenset(each for name in (*LOSSES, *ruled) for each in internals.overloads(name))


def _here() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _is_criterion(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Returns whether the module is a loss or a metric, which counts as no model."""
    if type(module).__module__ == nn.modules.loss.__name__:
        return True
    has_weights = next(module.parameters(), None) is not None
    return not has_weights and any(torch.is_tensor(value) and not value.is_leaf for value in args)
