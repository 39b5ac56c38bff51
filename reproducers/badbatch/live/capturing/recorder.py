"""Notes each call of a model before it runs, and the operators that are called around it."""

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from badbatch.batch.nested import map_tensors
from badbatch.bundle.step.backends import changed_flags
from badbatch.bundle.step.step import grad_mode
from badbatch.bundle.wrappers import compiled_parts, unwrapped
from badbatch.guards import faults
from badbatch.guards.select import rules_for
from badbatch.hooks import compiling, fastai_loaders, internals, loaders, module_calls, operators
from badbatch.hooks.observer import unobserved
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import line_of, stack
from badbatch.live.capturing import aborts, compiled_calls, host_copies, outside_calls
from badbatch.live.capturing.model_state import ModelState, forward_is_wrapped
from badbatch.live.capturing.outside_calls import OutsideCall
from badbatch.live.capturing.recent_batches import RecentBatches
from badbatch.live.capturing.step_names import StepNames
from badbatch.live.capturing.weights_copy import WeightsCopy

RECENT_STEPS = 2


@dataclass(eq=False)
class RecordedStep:
    """One call of a model, or of a step function."""

    name: str  # "step 7", "evaluation step 2"
    state: ModelState
    weights: WeightsCopy
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keys: dict[str, Any]  # of the bundle: generators, modes, flags and the step function
    cuda_rng_states: dict[int, torch.Tensor]  # of each GPU in use
    outputs: dict[str, "weakref.ref[torch.Tensor]"] = field(default_factory=dict)
    has_gradient: bool = False
    loss: OutsideCall | None = None  # its large arguments are meta tensors
    compiled_call: compiled_calls.CompiledCall | None = None  # that it is
    compiled_parts: Mapping[str, Any] = field(default_factory=dict)  # of the model's wrapper


@dataclass
class _History:
    names: StepNames = field(default_factory=StepNames)
    weights: WeightsCopy = field(default_factory=WeightsCopy)


# Shared by all recorders, since a loop may enter a new `capture` for each step.
_HISTORIES: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
# Of each wrapper, since a step that held the wrapper itself would keep its model alive.
_COMPILED_PARTS: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


class Recorder:
    def __init__(self, model: nn.Module | None, on_step: Callable[[], None]) -> None:
        """Follows `model`, or without one every module that no other module called."""
        self._parts = None if model is None else weakref.WeakSet(model.modules())
        self._on_step = on_step
        self._steps: deque[RecordedStep] = deque(maxlen=RECENT_STEPS)
        self.batches = RecentBatches()
        self.running: RecordedStep | None = None
        self.enclosing: RecordedStep | None = None  # the latest call of a step function
        self.call: OutsideCall | None = None  # that is running between steps, or has raised
        self.caller: tuple[CodeType, int] | None = None  # the instruction that made it
        self._owner: tuple[int, int] | None = None
        self.on_abort: Callable[[], None] | None = None  # of a compiled kernel, in `running`
        self._has_warned = self._has_compiled = False

    @property
    def steps(self) -> list[RecordedStep]:
        """The latest steps, but for those of a model that the script has let go of."""
        return [step for step in self._steps if step.state.is_alive]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Records the module calls of this thread, the losses between them, and all batches."""
        with (
            module_calls.wrapping(self._call_module),
            operators.listening(_operators_of_interest(), self._hear),
            compiling.wrapping(self._on_compile),
            loaders.watching(self._note_batch),
            fastai_loaders.watching(self._note_batch),
            self._owned_by(_here()),
        ):
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._owned_by(None)

    def enter_function(self, function: Callable[..., Any], model: nn.Module, batch: Any) -> None:
        if self.is_between_steps():
            host_copies.wait_for_device()
            with self.stepping_aside():
                self.enclosing = self._before(unwrapped(model), (batch,), {}, function)

    def step_in(self, frame: FrameType) -> RecordedStep | None:
        """Returns the step that `frame` was running, if it is the frame of ours that runs steps."""
        is_ours = frame.f_code is Recorder._run.__code__ and frame.f_locals["self"] is self
        return frame.f_locals["step"] if is_ours else None

    @contextlib.contextmanager
    def _owned_by(self, owner: tuple[int, int] | None) -> Iterator[None]:
        before, self._owner = self._owner, owner
        try:
            yield
        finally:
            self._owner = before

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Turns a fault of our own recording into one warning, since the training must go on."""
        try:
            yield
        except Exception as error:
            host_copies.wait_for_device()  # unless it was a kernel's error that surfaced here
            self._steps.clear()  # or an older step would take the blame for this one
            self.enclosing = self.call = self.caller = None
            if not self._has_warned:
                self._has_warned = True
                faults.warn_without_raising(
                    f"badbatch could not record a step, and let it run ({faults.describe(error)}). "
                    "It goes on recording, and will not warn of this again."
                )

    def _note_batch(self, batch: loaders.LoadedBatch) -> None:
        with self.stepping_aside():
            self.batches.add(batch)

    def _call_module(
        self,
        call: Callable[..., Any],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if (step := self._step_for(module, args, kwargs)) is None:
            return call(module, *args, **kwargs)
        return self._run(step, lambda: call(module, *args, **kwargs))

    def _call_compiled(
        self, describe: Callable[[], compiled_calls.Described | None], call: Callable[[], Any]
    ) -> Any:
        step = None
        with self.stepping_aside():
            if self.is_between_steps() and (described := describe()):
                compiled_call, model, inputs = described
                if self._parts is None or unwrapped(model) in self._parts:
                    host_copies.wait_for_device()
                    step = self._before(unwrapped(model), (inputs,), {})
                    step.compiled_call = compiled_call
        return self._run(step, call) if step else call()

    def _step_for(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RecordedStep | None:
        """Returns the step that this call begins, or None if it is no step."""
        if step := self.running:
            if step.keys["autocast"] is None and forward_is_wrapped(step.state.model):
                step.keys["autocast"] = _autocast()
        elif self.is_between_steps():
            with self.stepping_aside():
                model = unwrapped(module)
                if (self._parts is None or model in self._parts) and not _is_criterion(
                    module, args
                ):
                    # So that an earlier step's error comes while that step is still kept.
                    host_copies.wait_for_device()
                    if module is not model and module not in _COMPILED_PARTS:
                        _COMPILED_PARTS[module] = compiled_parts(module)
                    parts = _COMPILED_PARTS.get(module, {})
                    return replace(self._before(model, args, kwargs), compiled_parts=parts)
        return None

    def is_between_steps(self) -> bool:
        """Returns whether a call made now is the script's own, outside forward and backward."""
        busy = self.running or internals.running_node() is not None or internals.is_transforming()
        return self._owner == _here() and not busy and not internals.is_recording_graph()

    def _before(
        self,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        function: Callable[..., Any] | None = None,
    ) -> RecordedStep:
        self._on_step()
        history = _HISTORIES.setdefault(model, _History())
        name = history.names.next(model, is_function=function is not None)
        keys = {
            "rng_state": torch.get_rng_state(),
            "autocast": _autocast(),
            "grad_mode": grad_mode(),
            "backends": changed_flags() or None,
            "step": function,
        }
        states = {index: torch.cuda.get_rng_state(index) for index in internals.gpus_in_use()}
        with operators.paused(), unobserved():
            history.weights.refresh(model, name)
            args, kwargs = host_copies.map_batch(host_copies.copied, (args, kwargs))
            return RecordedStep(
                name, ModelState(model), history.weights, args, kwargs, keys, states
            )

    def _run(self, step: RecordedStep, forward: Callable[[], Any]) -> Any:
        self._steps.append(step)
        self.running, self.call, self.caller = step, None, None
        try:
            with operators.not_listening(), self._rescuing():
                output = forward()
        finally:
            self.running = None
        with self.stepping_aside():
            for expression, tensor in _parts_of(output):
                step.outputs[expression] = weakref.ref(tensor)
                step.has_gradient |= tensor.requires_grad
        return output

    def _rescuing(self) -> contextlib.AbstractContextManager[None]:
        may_abort = self._has_compiled and not torch.cuda.is_initialized()
        if not (self.on_abort and may_abort):
            return contextlib.nullcontext()
        return aborts.rescued_by(self.on_abort)

    def _on_compile(self, original: Any, compiled: Any) -> Any:
        self._has_compiled = True
        return compiled_calls.wrapped(original, compiled, self._call_compiled)

    def _hear(self, call: Call) -> Callable[[Any], None] | None:
        if self.is_between_steps() and all(map(_is_plain, call.args)):
            with self.stepping_aside():
                self._note_call(call)
            return self._forget_call
        return None

    def _forget_call(self, _result: Any) -> None:
        """Lets go of the arguments of a call that has passed. The logits may be among them."""
        self.call = self.caller = None

    def _note_call(self, call: Call) -> None:
        step = self.steps[-1] if self.steps and outside_calls.is_loss(call) else None
        arguments, link = outside_calls.given_arguments(call), None
        if step and outside_calls.takes_only_targets(arguments):
            link = next(
                (name for name, ref in step.outputs.items() if _is_alias(ref(), call.args[0])), None
            )
        line = line_of((frame.f_code.co_filename, number) for frame, number in stack())
        caller = next(frame for frame, _ in stack() if not _is_ours(frame))
        self.caller = caller.f_code, caller.f_lasti
        self.call = OutsideCall(
            str(call.operator), map_tensors(torch.Tensor.detach, arguments), line, link
        )
        if step:
            step.loss = replace(self.call, arguments=map_tensors(_for_later, arguments))


@functools.cache
def _operators_of_interest() -> frozenset[internals.Operator]:
    ruled = (name for rule in rules_for(None, None) for name in rule.operators if ":" not in name)
    return frozenset(
        x for name in (*outside_calls.LOSSES, *ruled) for x in internals.overloads(name)
    )


def _here() -> tuple[int, int]:
    """Returns this process and thread. Loader workers and `DataParallel` run modules in others."""
    return os.getpid(), threading.get_ident()


def _autocast() -> str | None:
    on = (device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
    return next((str(torch.get_autocast_dtype(x)).removeprefix("torch.") for x in on), None)


def _is_criterion(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Returns whether the module is a loss or a metric, which counts as no model."""
    if inspect.getmodule(type(module)) is nn.modules.loss:
        return True
    follows_model = any(torch.is_tensor(value) and not value.is_leaf for value in args)
    return follows_model and next(module.parameters(), None) is None


def _parts_of(output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    parts: dict[str, Any] = {"output": output}
    if isinstance(output, Mapping):
        parts = {f"output[{key!r}]": x for key, x in output.items() if isinstance(key, str | int)}
    elif isinstance(output, list | tuple):
        parts = {f"output[{index}]": value for index, value in enumerate(output)}
    return ((name, value) for name, value in parts.items() if torch.is_tensor(value))


def _is_alias(output: torch.Tensor | None, argument: torch.Tensor) -> bool:
    """Returns whether the argument is the output, or a view of all of it in the same shape."""
    if output is None or output is argument or not internals.has_values(output):
        return output is argument
    layouts = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in (output, argument)]
    return layouts[0] == layouts[1] and output.requires_grad == argument.requires_grad


def _is_plain(value: Any) -> bool:
    return not torch.is_tensor(value) or internals.has_values(value)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("badbatch.")


def _for_later(tensor: torch.Tensor) -> torch.Tensor:
    """Copies labels and small tensors. A language model's logits would take too long to copy."""
    if host_copies.is_small(tensor) or not tensor.is_floating_point():
        return host_copies.copied(tensor.detach())
    return host_copies.without_values(tensor)
