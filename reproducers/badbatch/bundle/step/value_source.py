"""Writes an object as the call that builds it, and notes what that source must import."""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from badbatch.bundle import tensor_literals
from badbatch.bundle.literals import literal
from badbatch.bundle.user_code.pickling import MAIN
from badbatch.hooks import internals
from badbatch.hooks.sites import is_users
from badbatch.integrations import lightning
from badbatch.integrations.offers import Recipe, offered

MISSING = inspect.Parameter.empty
MAX_DEPTH = 12
# The pytest file assigns these, so nothing else in it may have their names.
TEST_VARIABLES = ("model", "inputs", "targets", "bundle", "script", "result", "loss_fn")


@dataclass
class ValueWriter:
    """Writes values as source. Each method raises `TypeError` for one that it cannot write."""

    modules: dict[str, str] = field(default_factory=dict)  # libraries, by the name it has for each
    own: dict[str, str] = field(default_factory=dict)  # the module of each name of the user's
    _depth: int = 0

    def of(self, value: Any) -> str:
        return literal(value, self.object)

    def object(self, value: Any, part: Callable[[Any], str] | None = None) -> str:
        """Writes a value that has no literal. `part` writes the arguments of its constructor."""
        if isinstance(value, torch.Tensor):
            return _tensor(value)
        if isinstance(value, np.generic):
            return literal(value.item())
        if isinstance(value, enum.Enum):
            return f"{self.reference(type(value))}.{value.name}"
        if isinstance(value, type) or inspect.isroutine(value):
            return self.reference(value)
        if isinstance(value, functools.partial) and not (value.args or value.keywords):
            return self.of(value.func)
        return self.call(recipe_of(value), part)

    def call(self, recipe: Recipe, part: Callable[[Any], str] | None = None) -> str:
        if self._depth > MAX_DEPTH or not all(name.isidentifier() for name in recipe.kwargs):
            raise TypeError("it refers to itself, or a keyword is no name")
        write, self._depth = part or self.of, self._depth + 1
        try:
            named = (f"{name}={write(value)}" for name, value in recipe.kwargs.items())
            arguments = ", ".join([*map(write, recipe.args), *named])
        finally:
            self._depth -= 1
        return f"{self.reference(recipe.function)}({arguments})"

    def reference(self, value: Any) -> str:
        """Names a class or a function; a library's, by the outermost package that offers it."""
        name, home = getattr(value, "__name__", ""), getattr(value, "__module__", None) or ""
        if inspect.ismethod(value) and isinstance(value.__self__, type):
            return f"{self.reference(value.__self__)}.{name}"
        if getattr(torch.nn.functional, name, None) is value and not hasattr(torch, name):
            return f"torch.nn.functional.{name}"
        parts = home.split(".")
        packages = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        for package in [home] if is_own(home) else filter(None, packages):
            if name.isidentifier() and getattr(importlib.import_module(package), name, 0) is value:
                return self.name_in(package, name)
        raise TypeError(f"{value!r} cannot be imported")

    def name_in(self, module: str, name: str) -> str:
        if not is_own(module):
            return name if module == "builtins" else f"{self._alias(module)}.{name}"
        if name in TEST_VARIABLES or self.own.setdefault(name, module) != module:
            raise TypeError(f"two things are called {name}")
        return name

    def _alias(self, module: str) -> str:
        if module.partition(".")[0] == "torch" or module in sys.stdlib_module_names:
            return module  # the file imports these at its top
        name = re.sub(r"\W|^(?=\d)", "_", module.rpartition(".")[2].strip("_"), flags=re.ASCII)
        while name in TEST_VARIABLES or self.modules.get(name, module) != module:
            name += "_module"
        self.modules[name] = module
        return name


def is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return module in MAIN or (isinstance(file, str) and is_users(file))


def recipe_of(value: Any) -> Recipe:
    kind = type(value)
    known: Iterator[Recipe | None] = (find(value) for find in offered("RECIPES"))
    if recipe := next(filter(None, known), None):
        return recipe
    if isinstance(value, functools.partial):
        return Recipe(functools.partial, (value.func, *value.args), value.keywords)
    if kind is torch.device:
        return Recipe(torch.device, (value.type,))
    if kind in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
        return _of_container(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Recipe(kind, tuple(value))
    if isinstance(value, set | frozenset):
        return Recipe(kind, (sorted(value),))
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return Recipe(kind, (), vars(value))
    if isinstance(value, Mapping) and not dataclasses.is_dataclass(kind):
        return Recipe(kind, (dict(value),))
    if isinstance(value, torch.optim.Optimizer) or not hasattr(value, "__dict__"):
        raise TypeError(f"a {kind.__name__} has no source")
    return Recipe(kind, (), stored_arguments(value))


def stored_arguments(value: Any) -> dict[str, Any]:
    """Returns the arguments that an object keeps under their own names, unless at their default."""
    defaults = {each.name: each.default for each in parameters_of(type(value))}
    if dataclasses.is_dataclass(value):
        makers = {each.name: each.default_factory for each in dataclasses.fields(value)}
        defaults |= {name: make() for name, make in makers.items() if callable(make)}
    kept = {name: attribute(value, name) for name in defaults}
    for name, each in kept.items():  # `bias=True` is kept as a parameter, and `False` as None
        is_switch = type(defaults[name]) is bool and (each is None or torch.is_tensor(each))
        kept[name] = each is not None if is_switch else each
    return {
        name: x for name, x in kept.items() if x is not MISSING and not equals(x, defaults[name])
    }


def attribute(value: Any, name: str) -> Any:
    if name in (saved := lightning.saved_arguments(value)):
        return saved[name]
    found = getattr(value, name, getattr(value, f"_{name}", MISSING))
    # `dropout=0.1` is often kept as a layer of the same name.
    return found.p if isinstance(found, nn.Dropout) else found


def parameters_of(kind: type) -> list[inspect.Parameter]:
    """Returns the named parameters of its `__init__`. Those of an RNN hide behind `*args`."""
    owner = nn.RNNBase if issubclass(kind, nn.LSTM | nn.GRU | nn.RNN) else kind
    listed = inspect.signature(owner.__init__).parameters.values()
    named = [x for x in listed if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)][1:]
    return named if owner is kind else [each for each in named if each.name != "mode"]


def equals(value: Any, default: Any) -> bool:
    return type(value) is type(default) and not torch.is_tensor(value) and bool(value == default)


def _of_container(layers: nn.Module) -> Recipe:
    named = dict(layers.named_children())
    if isinstance(layers, nn.ModuleDict):
        return Recipe(nn.ModuleDict, (named,))
    if isinstance(layers, nn.Sequential) and not all(map(str.isdigit, named)):
        return Recipe(nn.Sequential, (OrderedDict(named),))
    assert isinstance(layers, nn.Sequential | nn.ModuleList)
    return Recipe(
        type(layers), tuple(layers) if isinstance(layers, nn.Sequential) else ([*layers],)
    )


def _tensor(tensor: torch.Tensor) -> str:
    found = internals.has_values(tensor) and tensor_literals.of_tensor(tensor.detach().cpu())
    if not found or found.assignments:
        raise TypeError("a tensor has no short form")
    return found.expression
