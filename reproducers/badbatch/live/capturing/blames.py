"""The kinds of step that a failure can be blamed on. Each puts together the keys of its bundle."""

import functools
import inspect
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn

from badbatch.batch.nested import map_batch, map_tensors, tensors_in
from badbatch.hooks import compiling
from badbatch.live.capturing.draft import Draft
from badbatch.live.capturing.excerpts import BoundExcerpt
from badbatch.live.capturing.generated import Statements
from badbatch.live.capturing.model_state import ModelState
from badbatch.live.capturing.outside_calls import OutsideCall
from badbatch.live.capturing.recorder import RecordedStep
from badbatch.live.compiled_calls import CompiledCall


class Until(Enum):
    """How far a replay must run to fail. Its value lists the keys that say so in a bundle."""

    LOSS = ()
    BACKWARD = ("backward",)
    FINITE_GRADIENTS = ("backward", "check_finite")  # nothing raised, but they were not finite

    @property
    def keys(self) -> dict[str, Any]:
        return dict.fromkeys(self.value, True)


@dataclass(frozen=True)
class ModelCall:
    """One call of the model or of a step function, perhaps with the loss of its output."""

    step: RecordedStep
    loss: OutsideCall | None = None
    until: Until = Until.LOSS

    @property
    def batch(self) -> dict[str, Any]:
        """The values that it takes from outside."""
        targets = list(self.loss.arguments.values())[1:2] if self.loss else []
        return {"inputs": (self.step.args, self.step.kwargs), "targets": targets}

    def keys(self, draft: Draft) -> dict[str, Any]:
        step = self.step
        draft.note_model(step.state.model)
        model, inputs = step.state.rebuilt(draft.placed), _inputs(step)
        inputs = map_batch(draft.stand_in, inputs) if draft.stand_in else inputs  # it is a copy
        keys = {**step.given_keys, "model": model, "inputs": inputs, **self.until.keys}
        if step.compiled_parts:
            keys["compiled"] = step.compiled_parts
        if step.compiled_call:
            keys |= _compiled_keys(step.compiled_call, model, draft)
        elif step.state.method and not step.keys["step"]:
            call = f"return model.{step.state.method}({'**' if step.kwargs else '*'}inputs)"
            statements = Statements([call], ["model", "inputs"])
            keys["step"] = statements.as_step("model, inputs", "model, inputs", draft.scratch)
        return keys | (_loss_keys(self.loss, draft) if self.loss else {})


@dataclass(frozen=True)
class OperatorCall:
    """One operator that the script called by itself, with the arguments that it had."""

    step: RecordedStep | None  # the one before it, if a model has run
    call: OutsideCall

    def keys(self, draft: Draft) -> dict[str, Any]:
        if self.step:
            draft.note_model(self.step.state.model)
        draft.note(
            f"{self.call.name} was called at {self.call.line}, outside the model, so the bundle is "
            "that call and its arguments. To cut the batch instead, decorate a function "
            "`step(model, batch)` with `badbatch.capture`."
        )
        names = {name: "input" if name == "self" else name for name in self.call.arguments}
        values = {names[x]: y for x, y in map_tensors(draft.placed, self.call.arguments).items()}
        inputs = {name: value for name, value in values.items() if [*tensors_in(value)]}
        constants = {name: value for name, value in values.items() if name not in inputs}
        call = self.call.statements([*values], names).as_step("**given", "**given", draft.scratch)
        return {"model": functools.partial(call, **constants), "inputs": inputs}


@dataclass(frozen=True)
class OwnStatements:
    """An excerpt of the user's code. The modes and the generators are those before `step`."""

    step: RecordedStep
    excerpt: BoundExcerpt
    until: Until = Until.LOSS

    @property
    def batch(self) -> dict[str, Any]:
        return {"inputs": self.excerpt.inputs}

    def keys(self, draft: Draft) -> dict[str, Any]:
        found, kept = self.excerpt, self.step.state
        draft.note_model(next(iter(found.models.values())))
        draft.note(f"The step is {found.quoted()}. `inputs` holds the variables that it reads.")
        models = {
            name: (kept if model is kept.model else ModelState(model)).rebuilt(draft.placed)
            for name, model in found.models.items()
        }
        are_several = len(models) > 1
        passed = (f"{x}=model[{x!r}]" if are_several else f"{x}=model" for x in models)
        arguments = ", ".join([*passed, "**inputs", "**constants"])
        step = found.statements.as_step("model, inputs, /, **constants", arguments, draft.scratch)
        return {
            **self.step.given_keys,
            "model": nn.ModuleDict(models) if are_several else next(iter(models.values())),
            "inputs": map_batch(draft.placed, dict(found.inputs)),
            "step": functools.partial(step, **found.constants),
            **self.until.keys,
        }


Blame = ModelCall | OperatorCall | OwnStatements


def _inputs(step: RecordedStep) -> Any:
    """Returns the bundle's `inputs`. They are positional or named, so a mix of both is named."""
    if step.keys["step"] or step.compiled_call:
        return step.args[0]
    if not step.kwargs:
        return step.args
    called = getattr(type(step.state.model), step.state.method or "forward")
    parameters = inspect.signature(called).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    if len(names) < len(step.args):
        raise TypeError("the model takes `*args` along with keywords, which a bundle cannot hold.")
    return dict(zip(names, step.args, strict=False)) | step.kwargs


def _loss_keys(loss: OutsideCall, draft: Draft) -> dict[str, Any]:
    draft.note(f"`loss_fn` is the call of {loss.name} at {loss.line}.")
    first, second, *rest = loss.arguments
    values = map_tensors(draft.placed, {name: loss.arguments[name] for name in (second, *rest)})
    names = {first: str(loss.link), second: "targets", **{name: name for name in rest}}
    signature = "output, targets, **constants"
    statements = loss.statements(["output", "targets", *rest], names)
    loss_fn = statements.as_step(signature, signature, draft.scratch)
    targets = values.pop(second)
    return {"loss_fn": functools.partial(loss_fn, **values), "targets": targets}


def _compiled_keys(call: CompiledCall, model: nn.Module, draft: Draft) -> dict[str, Any]:
    names = ["model", "inputs", "function"]
    statements = Statements([f"return function({', '.join(call.arguments)})"], names)
    step = statements.as_step(", ".join(names), ", ".join(names), draft.scratch)
    keys = {
        "step": functools.partial(step, function=call.function),
        "compiled": {"step": compiling.options_of(call.compiled) or {}},
    }
    return keys | ({"globals": {call.model_global: model}} if call.model_global else {})
