"""Finds the user's statements behind a failure that is more than one call, with their values.

A loss on `logits.view(-1, C)`, a metric or a sampling call then fails at the user's line, and is
explained in the coordinates of their own variables.
"""

import ast
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from badbatch.batch.tree import parse
from badbatch.bundle.user_code.excerpt import Excerpt, excerpts
from badbatch.bundle.user_code.names import root_name
from badbatch.bundle.user_code.rewriting import returning_loss, with_attributes_as_names
from badbatch.bundle.wrappers import unwrapped
from badbatch.live.capturing.generated import Statements
from badbatch.live.scopes import Scope, attributes_of

MAX_QUOTED = 200  # characters


@dataclass(frozen=True)
class BoundExcerpt:
    """An excerpt, with the values that it reads from its scope."""

    excerpt: Excerpt
    scope: Scope
    models: Mapping[str, nn.Module]
    inputs: Mapping[str, Any]
    imports: Mapping[str, ModuleType]
    constants: Mapping[str, Any]

    @property
    def file(self) -> str:
        return os.path.basename(self.scope.code.co_filename)

    @property
    def updates_weights(self) -> bool:
        return any(isinstance(each, torch.optim.Optimizer) for each in self.constants.values())

    def only_calls(self, model: nn.Module) -> bool:
        """Returns whether its one use of a model is `model(...)`, as a plain bundle can hold."""
        (call, *more) = self.excerpt.model_calls
        is_plain = isinstance(call.func, ast.Name) and self.models.get(call.func.id) is model
        return is_plain and not more

    def quoted(self) -> str:
        first, lines = self.excerpt.first_line, self.excerpt.lines
        as_written = zip(lines, self.scope.source().split("\n")[first - 1 :], strict=False)
        text = "; ".join(
            line.strip() for kept, line in as_written if kept.strip() not in ("", "pass")
        )
        last = first + len(lines) - 1
        place = f"line {first}" if first == last else f"lines {first} to {last}"
        return f"{place} of {self.file}" + (f", `{text}`" if len(text) <= MAX_QUOTED else "")

    @property
    def set_by(self) -> dict[str, str]:
        """For each input that was drawn at random, the statement that drew it, by its path."""
        draws = ((name, node) for name, node in self.excerpt.draws.items() if name in self.inputs)
        return {
            f"inputs[{name!r}]": f"`{ast.unparse(node)[:MAX_QUOTED]}` at {self.file}:{node.lineno}"
            for name, node in draws
        }

    @property
    def statements(self) -> Statements:
        parameters = [*self.models, *self.inputs, *self.constants]
        imports = {name: module.__name__ for name, module in self.imports.items()}
        place = self.file, self.excerpt.first_line
        return Statements(self.excerpt.lines, parameters, place, imports)


def bound_excerpts(scope: Scope, to_loss: bool = False) -> Iterator[BoundExcerpt]:
    """Yields the excerpts that end at the scope's line, the shortest first.

    With `to_loss`, that line starts backward or returns the loss, and each returns the loss.
    """
    source = returning_loss(scope.source(), scope.line) if to_loss else scope.source()
    source, values = with_attributes_as_names(source, scope.values, _parts_to_name)
    models = {name: unwrapped(value) for name, value in values.items() if _is_model(value)}
    imports = {name: value for name, value in values.items() if isinstance(value, ModuleType)}
    optimizers = [name for name, x in values.items() if isinstance(x, torch.optim.Optimizer)]

    def is_model_call(call: ast.Call) -> bool:
        is_bookkeeping = isinstance(call.func, ast.Attribute) and hasattr(nn.Module, call.func.attr)
        is_forward = isinstance(call.func, ast.Attribute) and call.func.attr == "forward"
        return root_name(call.func) in models and (is_forward or not is_bookkeeping)

    fixed = [*models, *imports, *optimizers]
    for found in excerpts(source, scope.line, is_model_call, fixed, optimizers):
        read = {name: values[name] for name in sorted(found.reads) if name in values}
        data = {name: x for name, x in read.items() if name not in models and name not in imports}
        if any(isinstance(each, Iterator | DataLoader | Dataset) for each in data.values()):
            return  # from here on, the statements would load another batch
        inputs = {name: x for name, x in data.items() if name not in fixed and _holds_tensors(x)}
        if inputs and found.first_line > 1:
            yield BoundExcerpt(
                found,
                scope,
                {name: models[name] for name in read if name in models},
                inputs,
                {name: imports[name] for name in read if name in imports},
                {name: value for name, value in data.items() if name not in inputs},
            )


def _parts_to_name(name: str, value: Any) -> Mapping[str, Any]:
    """Returns the attributes of an object, such as a trainer, that the step must not hold whole."""
    if isinstance(value, nn.Module | torch.Tensor | torch.optim.Optimizer | ModuleType | type):
        return {}
    parts = attributes_of(value)
    is_owner = name == "self" or any(isinstance(part, nn.Module) for part in parts.values())
    return parts if is_owner else {}


def _is_model(value: Any) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _holds_tensors(value: Any) -> bool:
    is_code = callable(value) and not hasattr(value, "keys")  # a batch of graphs can be called
    return not is_code and any(leaf.is_array for leaf in parse({"inputs": value}).leaves())
