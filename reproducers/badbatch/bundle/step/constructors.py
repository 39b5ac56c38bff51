"""Finds the call that builds a pickled model, so that a test can build it from today's code.

An argument is proposed from an attribute of its name, or from the sizes that it is seen to set.
The call counts as known only if it gives the same layers, shapes and settings.
"""

import contextlib
import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from badbatch.bundle.literals import literal
from badbatch.bundle.step.step import Step
from badbatch.integrations import lightning, transformers

MAX_PROBED = 8  # arguments
MAX_SMALL_BYTES = 256 << 20  # such a model is built for real; the meta device is slow to start
FIRST_GUESS = 8
_SCALARS = (bool, int, float, str, type(None))
_MISSING = inspect.Parameter.empty


@dataclass(frozen=True)
class Constructor:
    source: str  # "tagger.Tagger(vocab=8000)"
    modules: Mapping[str, str]  # to import, by the name that the source has for each
    reads_config: bool = False  # its argument is read from the model's folder

    @property
    def shown(self) -> str:
        """The call as a report has it."""
        name = self.source.partition("(")[0]
        return f"{name}() from its config.json" if self.reads_config else self.source


def constructors_of(step: Step) -> dict[str, Constructor]:
    """Returns those that are known of "model" and "loss_fn".

    It runs the user's code, and so belongs in a trial process.
    """
    model, kwargs = step.stored["model"], step.stored.get("model_kwargs") or {}
    found = {
        "model": _factory_call(model, kwargs) if isinstance(model, str) else _constructor_of(model),
        "loss_fn": _constructor_of(step.stored["loss_fn"]) if step.has("loss_fn") else None,
    }
    return {key: each for key, each in found.items() if each}


def _constructor_of(value: Any) -> Constructor | None:
    with contextlib.suppress(Exception, SystemExit):
        writer = _Writer()
        if not isinstance(value, nn.Module):
            return Constructor(writer.reference(value), writer.modules)
        for arguments in _proposals(value):
            with contextlib.suppress(Exception):
                found = Constructor(writer.call(type(value), arguments), writer.modules)
                scope = {name: sys.modules[module] for name, module in writer.modules.items()}
                built = _built(value, lambda: eval(found.source, scope | {"torch": torch}))  # noqa: B023
                if _structure(built) == _structure(value):
                    return found
    return None


def _factory_call(name: str, kwargs: Mapping[str, Any]) -> Constructor | None:
    module, _, attribute = name.partition(":")
    writer = _Writer()
    try:
        source = f"{writer.alias(module)}.{attribute}({writer.keywords(kwargs)})"
    except TypeError:
        return None
    return Constructor(source, writer.modules)


@dataclass
class _Writer:
    """Writes values as source. Raises `TypeError` for one that it cannot write."""

    modules: dict[str, str] = field(default_factory=dict)

    def of(self, value: Any) -> str:
        return literal(value, self._object)

    def _object(self, value: Any) -> str:
        if transformers.is_config(value):
            return self.call(type(value), transformers.config_arguments(value))
        if isinstance(value, nn.Module) or dataclasses.is_dataclass(type(value)):
            return self.call(type(value), _stored_arguments(value))
        return self.reference(value)

    def call(self, function: Any, arguments: Mapping[str, Any]) -> str:
        return f"{self.reference(function)}({self.keywords(arguments)})"

    def keywords(self, arguments: Mapping[str, Any]) -> str:
        if not all(name.isidentifier() for name in arguments):
            raise TypeError("a keyword is no name")
        return ", ".join(f"{name}={self.of(value)}" for name, value in arguments.items())

    def reference(self, value: Any) -> str:
        """Names a class or a function by the outermost package that offers it."""
        name, home = getattr(value, "__name__", ""), getattr(value, "__module__", None) or ""
        parts = home.split(".")
        for package in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
            if name.isidentifier() and getattr(importlib.import_module(package), name, 0) is value:
                return f"{self.alias(package)}.{name}"
        raise TypeError(f"{value!r} cannot be imported")

    def alias(self, module: str) -> str:
        if module.partition(".")[0] == "torch":
            return module
        name = re.sub(r"\W|^(?=\d)", "_", module.rpartition(".")[2].strip("_"), flags=re.ASCII)
        while name in ("model", "inputs", "targets", "bundle", "script", "result") or (
            self.modules.get(name, module) != module
        ):
            name += "_module"
        self.modules[name] = module
        return name


def _proposals(model: nn.Module) -> Iterator[dict[str, Any]]:
    stored = _stored_arguments(model)
    yield stored
    sizes = {
        each.name: FIRST_GUESS if each.default is _MISSING else each.default
        for each in _parameters(type(model))
        if _attribute(model, each.name) is _MISSING
        and (each.default is _MISSING or type(each.default) is int)
    }
    if 0 < len(sizes) <= MAX_PROBED:
        found = stored | {name: _solved(model, stored | sizes, name) for name in sizes}
        defaults = {each.name: each.default for each in _parameters(type(model))}
        yield {name: x for name, x in found.items() if not _equals(x, defaults[name])}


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


def _stored_arguments(value: Any) -> dict[str, Any]:
    """Returns the arguments that an object keeps under their own names, unless at their default."""
    defaults = {each.name: each.default for each in _parameters(type(value))}
    if dataclasses.is_dataclass(value):
        makers = {each.name: each.default_factory for each in dataclasses.fields(value)}
        defaults |= {name: make() for name, make in makers.items() if callable(make)}
    kept = {name: _attribute(value, name) for name in defaults}
    for name, each in kept.items():  # `bias=True` is kept as a parameter, and `False` as None
        is_switch = type(defaults[name]) is bool and (each is None or torch.is_tensor(each))
        kept[name] = each is not None if is_switch else each
    return {
        name: x for name, x in kept.items() if x is not _MISSING and not _equals(x, defaults[name])
    }


def _attribute(value: Any, name: str) -> Any:
    if name in (saved := lightning.saved_arguments(value)):
        return saved[name]
    found = getattr(value, name, getattr(value, f"_{name}", _MISSING))
    # `dropout=0.1` is often kept as a layer of the same name.
    return found.p if isinstance(found, nn.Dropout) else found


def _parameters(kind: type) -> list[inspect.Parameter]:
    listed = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return [x for x in listed if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)][1:]


def _equals(value: Any, default: Any) -> bool:
    return type(value) is type(default) and not torch.is_tensor(value) and bool(value == default)
