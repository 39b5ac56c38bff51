"""Notes each call of a model before it runs, and the operators that are called around it."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from badbatch.batch.nested import map_batch, map_tensors
from badbatch.bundle.step.backends import changed_flags
from badbatch.bundle.step.step import grad_mode
from badbatch.bundle.wrappers import compiled_parts, unwrapped
from badbatch.guards import faults
from badbatch.hooks import internals, operators
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import is_ours, line_in, stack
from badbatch.integrations import accelerate
from badbatch.integrations.offers import LoadedBatch
from badbatch.live import host_copies, monitor, pinned
from badbatch.live.capturing import outside_calls
from badbatch.live.capturing.model_state import ModelState
from badbatch.live.capturing.outside_calls import OutsideCall
from badbatch.live.capturing.step_names import StepNames
from badbatch.live.capturing.weights_copy import WeightsCopy
from badbatch.live.compiled_calls import CompiledCall
from badbatch.live.policy import Policy, StepCall, is_loss
from badbatch.live.samples.recent_batches import RecentBatches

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
    loss: OutsideCall | None = None  # its large arguments are meta tensors, and a linked one None
    compiled_call: CompiledCall | None = None  # that it is
    compiled_parts: Mapping[str, Any] = field(default_factory=dict)  # of the model's wrapper
    delivery: pinned.Delivery = field(default_factory=pinned.Delivery)  # of its copies

    @property
    def number(self) -> int:
        return int(next(word for word in self.name.split() if word.isdecimal()))

    def rewind_generators(self) -> None:
        torch.set_rng_state(self.keys["rng_state"])
        for index, state in self.cuda_rng_states.items():
            torch.cuda.set_rng_state(state, index)

    @property
    def given_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self.keys.items() if value is not None}

    @property
    def linked_loss(self) -> OutsideCall | None:
        """Its loss, if that was given the model's output as it was."""
        return self.loss if self.loss and self.loss.link else None


@dataclass
class _History:
    names: StepNames = field(default_factory=StepNames)
    weights: WeightsCopy = field(default_factory=WeightsCopy)
    moving: set[int] = field(default_factory=set)  # the modules that write to a large buffer
    has_trained: bool = False


# Shared by all recorders, since a loop may enter a new `capture` for each step.
_HISTORIES: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
# Of each wrapper, since a step that held the wrapper itself would keep its model alive.
_COMPILED_PARTS: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


class Recorder(Policy):
    def __init__(self, batches: RecentBatches | None = None) -> None:
        """`batches` are kept by another recorder, which hears of those of all threads."""
        self.batches, self._keeps_batches = batches or RecentBatches(), batches is None
        self.current: RecordedStep | OutsideCall | None = None  # an outside call stays if it raises
        self.enclosing: RecordedStep | None = None  # the latest call of a step function
        self.count = 0  # of the steps that have begun
        self._steps: deque[RecordedStep] = deque(maxlen=RECENT_STEPS)
        self._begun: pinned.QueuePoint | None = None  # where the latest of them began
        self._has_warned = False

    @property
    def steps(self) -> list[RecordedStep]:
        """The latest steps, but for those of a model that the script has let go of."""
        return [step for step in self._steps if step.state.is_alive]

    def can_restore(self, model: nn.Module) -> bool:
        """Returns whether a training step has shown which of its large buffers need a copy."""
        return model in _HISTORIES and _HISTORIES[model].has_trained

    def on_batch(self, batch: LoadedBatch) -> None:
        if self._keeps_batches:
            with self.stepping_aside():
                self.batches.add(batch)

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        if (step := self._recorded(call) if is_plain_pass() else None) is None:
            return run()
        self._steps.append(step)
        self.current = step
        try:
            output = run()
        finally:
            self.current = None
        with self.stepping_aside():
            for expression, tensor in _parts_of(output):
                step.outputs[expression] = weakref.ref(tensor)
                step.has_gradient |= tensor.requires_grad
            if call.trains:
                history = _HISTORIES[step.state.model]
                history.moving.update(id(module) for module, _ in step.state.lost_buffers())
                history.has_trained = True
        return output

    def on_layer(self) -> None:
        step = self.current
        if isinstance(step, RecordedStep) and accelerate.has_autocast(step.state.model):
            step.keys["autocast"] = step.keys["autocast"] or _autocast()

    def on_operator(self, call: Call) -> Callable[[Any], None] | None:
        if monitor.is_in_step() or not (is_plain_pass() and all(map(_is_plain, call.args))):
            return None
        with self.stepping_aside():
            self._note_call(call)
        return self._forget_call

    def enter_function(self, function: Callable[..., Any], model: nn.Module, batch: Any) -> None:
        """Notes that a step function begins, which then takes the blame for all that it does."""
        if is_plain_pass() and not monitor.is_in_step():
            self.enclosing = self._recorded(StepCall(model, (batch,), {}), function)

    def step_in(self, frame: FrameType) -> RecordedStep | None:
        """Returns the step that `frame` was running, if it is the frame of ours that runs steps."""
        is_its = frame.f_code is Recorder.on_step.__code__ and frame.f_locals["self"] is self
        return frame.f_locals.get("step") if is_its else None

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Turns a fault of our own recording into one warning, since the training must go on."""
        try:
            yield
        except Exception as error:
            host_copies.wait_for_device()  # unless it was a kernel's error that surfaced here
            self._steps.clear()  # or an older step would take the blame for this one
            self.enclosing = self.current = None
            if not self._has_warned:
                self._has_warned = True
                faults.warn_without_raising(
                    f"badbatch could not record a step, and let it run ({faults.describe(error)}). "
                    "It goes on recording, and will not warn of this again."
                )

    def _recorded(
        self, call: StepCall, function: Callable[..., Any] | None = None
    ) -> RecordedStep | None:
        with self.stepping_aside():
            if self._begun:  # the error of the oldest step must come while that is kept
                self._begun.wait()
            self.count += 1
            model = unwrapped(call.module)
            history = _HISTORIES.get(model) or _HISTORIES.setdefault(model, _History())
            name = history.names.next(model, is_function=function is not None)
            keys = {
                "rng_state": torch.get_rng_state(),
                "autocast": _autocast(),
                "grad_mode": grad_mode(),
                "backends": changed_flags() or None,
                "step": function,
            }
            states = {index: torch.cuda.get_rng_state(index) for index in internals.gpus_in_use()}
            with operators.hidden():
                history.weights.refresh(model, name)
                args, kwargs = map_batch(host_copies.sent, (call.args, call.kwargs))
                state = ModelState(model, history.moving, call.trains and not history.has_trained)
            self._begun = pinned.QueuePoint()
            parts = {} if function or call.compiled else _compiled_parts(call.module, model)
            kept = state, history.weights, args, kwargs, keys, states
            return RecordedStep(name, *kept, compiled_call=call.compiled, compiled_parts=parts)
        return None

    def _forget_call(self, _result: Any) -> None:
        """Lets go of the arguments of a call that has passed. The logits may be among them."""
        self.current = None

    def _note_call(self, call: Call) -> None:
        step = steps[-1] if is_loss(call) and (steps := self.steps) else None
        arguments, link = outside_calls.given_arguments(call), None
        if step and outside_calls.takes_only_targets(arguments):
            link = next(
                (name for name, ref in step.outputs.items() if _is_alias(ref(), call.args[0])), None
            )
        caller = next(
            (x.f_code, x.f_lasti) for x, _ in stack() if not is_ours(x.f_code.co_filename)
        )
        detached = map_tensors(torch.Tensor.detach, arguments)
        self.current = OutsideCall(str(call.operator), detached, line_in(stack()), link, caller)
        if step:
            if link:  # a replay computes it anew
                arguments[next(iter(arguments))] = None
            step.loss = replace(self.current, arguments=map_tensors(_for_later, arguments))


def is_plain_pass() -> bool:
    """Returns whether values can be copied now: not in backward, `vmap`, a trace or a graph."""
    is_traced = internals.is_transforming() or internals.is_recording_graph()
    return internals.running_node() is None and not is_traced


def _compiled_parts(wrapper: nn.Module, model: nn.Module) -> dict[str, Any]:
    if wrapper is not model and wrapper not in _COMPILED_PARTS:
        _COMPILED_PARTS[wrapper] = compiled_parts(wrapper)
    return _COMPILED_PARTS.get(wrapper, {})


def _autocast() -> str | None:
    on = (device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
    return next((str(torch.get_autocast_dtype(x)).removeprefix("torch.") for x in on), None)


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


def _for_later(tensor: torch.Tensor) -> torch.Tensor:
    """Copies labels and small tensors. A language model's logits would take too long to copy."""
    if host_copies.is_small(tensor) or not tensor.is_floating_point():
        return host_copies.sent(tensor.detach())
    return host_copies.without_values(tensor)
