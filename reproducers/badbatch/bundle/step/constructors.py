"""Finds the call that builds a pickled model, so that a test can build it from today's code.

An argument is proposed from an attribute of its name, or from the sizes that it is seen to set.
The call counts as known only if it gives the same layers, shapes and settings.
"""

import ast
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from badbatch.bundle.literals import literal
from badbatch.bundle.step.step import Step
from badbatch.bundle.step.value_source import (
    MISSING,
    ValueWriter,
    attribute,
    equals,
    parameters_of,
    recipe_of,
)
from badbatch.bundle.user_code.names import reads
from badbatch.integrations import transformers
from badbatch.integrations.offers import Recipe

MAX_CHANGED = 4  # plain attributes that a step or the script has set since
MAX_PROBED = 8  # arguments
MAX_SMALL_BYTES = 256 << 20  # such a model is built for real; the meta device is slow to start
FIRST_GUESS = 8
_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Constructor:
    source: str  # "Tagger(vocab=8000)"
    modules: Mapping[str, str]  # the libraries to import, by the name that the source has for each
    own: Mapping[str, str]  # the module of each name of the user's that it reads
    state: tuple[str, ...] = ()  # statements that give `model` what it has come to hold since
    reads_config: bool = False  # its argument is read from the model's folder

    @property
    def shown(self) -> str:
        """The call as a report shows it."""
        name = self.source.partition("(")[0]
        return f"{name}() from its config.json" if self.reads_config else self.source


def constructors_of(step: Step) -> dict[str, Constructor]:
    """Returns those that are known of "model", "loss_fn" and "step".

    It runs the user's code, and so belongs in a trial process.
    """
    found = {}
    for key in filter(step.has, ("model", "loss_fn", "step")):
        with contextlib.suppress(Exception, SystemExit):
            value = step.stored[key]
            found[key] = _factory_call(step) if isinstance(value, str) else _constructor_of(value)
    return {key: each for key, each in found.items() if each}


def _constructor_of(value: Any) -> Constructor | None:
    if not isinstance(value, nn.Module):
        return Constructor((writer := ValueWriter()).of(value), writer.modules, writer.own)
    found = None
    for recipe in _proposals(value):
        with contextlib.suppress(Exception):
            source = (writer := ValueWriter()).call(recipe)
            built = _built(value, functools.partial(eval, source, _scope(writer, source)))
            settings = _settings_to_set(built, value)
            state = (*settings, *_values_to_set(built, value))
            found = Constructor(source, writer.modules, writer.own, state)
            if not settings:  # otherwise a later proposal may build it exactly
                break
    return found


def _scope(writer: ValueWriter, source: str) -> dict[str, Any]:
    """Returns the globals in which the source of a call can be evaluated."""
    standard = reads(ast.parse(source).body[0]) & {"torch", *sys.stdlib_module_names}
    modules = {name: name for name in standard - {*writer.own}} | writer.modules
    scope = {name: sys.modules[module] for name, module in modules.items()}
    return scope | {name: getattr(sys.modules[x], name) for name, x in writer.own.items()}


def _factory_call(step: Step) -> Constructor:
    module, _, name = step.stored["model"].partition(":")
    writer, (first, dot, rest) = ValueWriter(), name.partition(".")
    given = step.stored.get("model_kwargs") or {}
    if not all(map(str.isidentifier, [*given, *name.split(".")])):
        raise TypeError("a keyword is no name")
    keywords = ", ".join(f"{key}={writer.of(value)}" for key, value in given.items())
    source = f"{writer.name_in(module, first)}{dot}{rest}({keywords})"
    return Constructor(source, writer.modules, writer.own)


def _proposals(model: nn.Module) -> Iterator[Recipe]:
    yield (first := recipe_of(model))
    stored, listed = dict(first.kwargs), parameters_of(type(model))
    sizes = {
        each.name: FIRST_GUESS if each.default is MISSING else each.default
        for each in listed
        if attribute(model, each.name) is MISSING
        and (each.default is MISSING or type(each.default) is int)
    }
    if 0 < len(sizes) <= MAX_PROBED and not first.args:
        found = stored | {name: _solved(model, stored | sizes, name) for name in sizes}
        defaults = {each.name: each.default for each in listed}
        yield Recipe(
            type(model), (), {k: x for k, x in found.items() if not equals(x, defaults[k])}
        )


def _settings_to_set(built: nn.Module, model: nn.Module) -> list[str]:
    """Returns statements for the few plain attributes that differ. Raises if anything else does."""
    theirs, own = _structure(built), _structure(model)
    differing = [key for key in own | theirs if own.get(key, MISSING) != theirs.get(key, MISSING)]
    are_plain = (len(key) == 2 and key[1] in vars(model.get_submodule(key[0])) for key in differing)
    if len(differing) > MAX_CHANGED or not all(are_plain):
        raise TypeError("it builds another model")
    return [f"{_reach(*key)} = {literal(own[key])}" for key in differing]


def _values_to_set(built: nn.Module, model: nn.Module) -> Iterator[str]:
    """Yields a statement for each counter in a buffer that has moved."""
    fresh = {name: x for name, x in built.named_buffers() if not x.is_meta}
    for name, tensor in model.named_buffers():
        is_count = tensor.numel() == 1 and not tensor.is_floating_point()
        is_used = name in fresh and not name.endswith("num_batches_tracked")
        if is_count and is_used and tensor.item() != fresh[name].item():
            yield f"{_reach(*name.rpartition('.')[::2])}.fill_({tensor.item()})"


def spoiling(model: nn.Module, name: str) -> str:
    """Returns the statement that gives a new model the first NaN or infinity of this weight."""
    path, _, own = name.rpartition(".")
    tensor = getattr(model.get_submodule(path), own).detach()
    at = tuple((~tensor.isfinite()).nonzero()[0].tolist())
    index = ", ".join(map(str, at)) or "..."
    return f"{_reach(path, own)}.data[{index}] = {literal(tensor[at].item())}"


def _reach(path: str, name: str) -> str:
    """Returns the source of a submodule's attribute, such as "model.encoder.scale"."""
    if not name.isidentifier():
        raise TypeError("an attribute has no name")
    is_plain = all(part.isidentifier() for part in path.split(".") if path)
    owner = f"model.{path}".rstrip(".") if is_plain else f"model.get_submodule({literal(path)})"
    return f"{owner}.{name}"


def _solved(model: nn.Module, guess: dict[str, Any], name: str) -> int:
    """Doubles one argument, and reads its real value off a size that grows with it."""
    low, real = guess[name], _numbers(model)
    before = _numbers(_built(model, lambda: type(model)(**guess)))
    after = _numbers(_built(model, lambda: type(model)(**guess | {name: 2 * low})))
    moved = [key for key in real if key in before and after.get(key, before[key]) != before[key]]
    if not moved:
        return int(low)
    key = next((key for key in moved if (before[key], after[key]) == (low, 2 * low)), moved[0])
    return int(low + (real[key] - before[key]) * low // (after[key] - before[key]))


def _built(like: nn.Module, build: Callable[[], nn.Module]) -> nn.Module:
    is_small = sum(each.nbytes for each in like.parameters()) <= MAX_SMALL_BYTES
    with _Uninitialised(), torch.device("cpu" if is_small else "meta"):
        return build()


class _Uninitialised(TorchFunctionMode):
    """Skips the fills of `torch.nn.init`, which take most of a constructor's time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Not `Tensor.normal_` itself: `trunc_normal_` calls that until the values are in range.
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _structure(model: nn.Module) -> dict[tuple[str, ...], Any]:
    found: dict[tuple[str, ...], Any] = {}
    for path, module in model.named_modules():
        found[path, "class"], found[path, "children"] = type(module), len([*module.children()])
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            found[path, name] = tensor.dtype
            found |= {(path, name, str(dim)): size for dim, size in enumerate(tensor.shape)}
        for name, value in vars(module).items():
            is_setting = not (name.startswith("_") or name in transformers.NO_SETTINGS)
            if is_setting and type(value) in _SCALARS:
                found[path, name] = value
    return found


def _numbers(model: nn.Module) -> dict[tuple[str, ...], int]:
    return {key: value for key, value in _structure(model).items() if type(value) is int}
