"""Makes a bundle's step from the user's own statements, for a failure that is more than one call.

A loss on `logits.view(-1, C)`, a metric or a sampling call then fails at the user's line, and is
explained in the coordinates of their own variables.
"""

import ast
import functools
import linecache
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from badbatch.axes.tree import parse
from badbatch.bundle.wrappers import unwrapped
from badbatch.capturing import generated, host_copies
from badbatch.capturing.model_state import ModelState
from badbatch.capturing.recorder import RecordedStep, Recorder
from badbatch.emit.literals import text_literal
from badbatch.guards.block import guard
from badbatch.guards.violation import Violation
from badbatch.sites import is_users
from badbatch.user_code.excerpt import Excerpt, excerpt, root_name

Placed = Callable[[torch.Tensor], torch.Tensor]

MAX_QUOTED = 200  # characters

_SOURCE = '''\
"""The statements of your script that lead to the failure, as a step."""

{imports}
STATEMENTS = {statements}

# They keep the numbers of their lines, so that a failure points into your own file.
exec(compile("\\n" * {blank_lines} + STATEMENTS, {file!r}, "exec"))


def step(model, inputs, /, **constants):
    return statements({models}, **inputs, **constants)
'''


@dataclass(frozen=True)
class ExcerptStep:
    """An excerpt, with the values that it reads from the frame that failed."""

    excerpt: Excerpt
    file: str
    line: int
    models: Mapping[str, nn.Module]
    inputs: Mapping[str, Any]
    imports: Mapping[str, ModuleType]
    constants: Mapping[str, Any]

    @property
    def updates_weights(self) -> bool:
        return any(isinstance(each, torch.optim.Optimizer) for each in self.constants.values())

    def only_calls(self, model: nn.Module) -> bool:
        """Returns whether its one use of a model is `model(...)`, as a plain bundle can hold."""
        (call, *more) = self.excerpt.model_calls
        is_plain = isinstance(call.func, ast.Name) and self.models.get(call.func.id) is model
        return is_plain and not more

    def quoted(self) -> str:
        first, text = (
            self.excerpt.first_line,
            "; ".join(filter(None, map(str.strip, self.excerpt.lines))),
        )
        last = first + len(self.excerpt.lines) - 1
        place = f"line {first}" if first == last else f"lines {first} to {last}"
        return f"{place} of {self.file}" + (f", `{text}`" if len(text) <= MAX_QUOTED else "")

    def keys(self, step: RecordedStep, placed: Placed, folder: Path) -> dict[str, Any]:
        """Returns the bundle's keys. The modes and the generators are those before `step`."""
        states = {
            name: step.state if model is step.state.model else ModelState(model)
            for name, model in self.models.items()
        }
        models = {name: state.rebuilt(placed) for name, state in states.items()}
        return {
            **{key: value for key, value in step.keys.items() if value is not None},
            "model": nn.ModuleDict(models) if len(models) > 1 else next(iter(models.values())),
            "inputs": host_copies.map_batch(placed, dict(self.inputs)),
            "step": functools.partial(
                generated.module(self._source(), folder).step, **self.constants
            ),
        }

    def fails_again(self, step: RecordedStep, error: BaseException, folder: Path) -> bool:
        """Runs it on copies, and returns whether the same line raises the same kind of error."""
        keys = self.keys(step, _copy_unless_weight, folder)
        try:
            with torch.random.fork_rng(step.cuda_rng_states), torch.no_grad(), guard():
                torch.set_rng_state(keys["rng_state"])
                for index, state in step.cuda_rng_states.items():
                    torch.cuda.set_rng_state(state, index)
                with _autocast(step):
                    keys["step"](keys["model"], keys["inputs"])
        except Exception as again:
            places = ((f.f_code.co_filename, n) for f, n in traceback.walk_tb(again.__traceback__))
            return (self.file, self.line) in places and isinstance(again, Violation | type(error))
        return False

    def _source(self) -> str:
        lines = self.excerpt.lines
        indent = "" if lines[0][:1].isspace() else "    "
        parameters = ", ".join([*self.models, *self.inputs, *self.constants])
        body = "".join(f"{indent * bool(line)}{line}\n" for line in lines)
        several = len(self.models) > 1
        return _SOURCE.format(
            imports="".join(f"import {x.__name__} as {name}\n" for name, x in self.imports.items()),
            statements=text_literal(f"def statements({parameters}):\n{body}"),
            blank_lines=self.excerpt.first_line - 2,
            file=self.file,
            models=", ".join(f"{x}=model{f'[{x!r}]' * several}" for x in self.models),
        )


def excerpt_steps(recorder: Recorder, error: BaseException) -> Iterator[ExcerptStep]:
    """Yields one for each frame of the user's that calls a model, the innermost first."""
    outside: list[tuple[FrameType, int]] = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        if recorder.step_in(frame):
            break
        outside.insert(0, (frame, line))
    frames = (each for each in outside if is_users(each[0].f_code.co_filename))
    return filter(None, (_in_frame(frame, line) for frame, line in frames))


def _in_frame(frame: FrameType, line: int) -> ExcerptStep | None:
    values, file = {**frame.f_globals, **frame.f_locals}, frame.f_code.co_filename
    models = {name: unwrapped(value) for name, value in values.items() if _is_model(value)}
    imports = {name: value for name, value in values.items() if isinstance(value, ModuleType)}
    optimizers = [name for name, x in values.items() if isinstance(x, torch.optim.Optimizer)]

    def is_model_call(call: ast.Call) -> bool:
        is_bookkeeping = isinstance(call.func, ast.Attribute) and hasattr(nn.Module, call.func.attr)
        return root_name(call.func) in models and not is_bookkeeping

    source = "".join(linecache.getlines(file, frame.f_globals))
    found = excerpt(source, line, is_model_call, [*models, *imports, *optimizers], optimizers)
    if not found or found.first_line < 2:
        return None
    read = {name: values[name] for name in sorted(found.reads) if name in values}
    data = {name: x for name, x in read.items() if name not in models and name not in imports}
    inputs = {name: x for name, x in data.items() if name not in optimizers and _holds_tensors(x)}
    if not inputs:
        return None
    return ExcerptStep(
        found,
        os.path.basename(file),
        line,
        {name: models[name] for name in read if name in models},
        inputs,
        {name: imports[name] for name in read if name in imports},
        {name: value for name, value in data.items() if name not in inputs},
    )


def _is_model(value: Any) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _holds_tensors(value: Any) -> bool:
    return not callable(value) and any(leaf.is_array for leaf in parse({"inputs": value}).leaves())


def _copy_unless_weight(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    gpu = host_copies.gpu_of(tensor)  # a small buffer was kept on the host
    return tensor.detach().to(tensor.device if gpu is None else f"cuda:{gpu}", copy=True)


def _autocast(step: RecordedStep) -> torch.autocast:
    dtype, device = step.keys["autocast"], "cuda" if step.cuda_rng_states else "cpu"
    return torch.autocast(device, dtype and getattr(torch, dtype), enabled=bool(dtype))
