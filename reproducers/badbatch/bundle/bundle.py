"""A bundle that is ready to run."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from badbatch import internals
from badbatch.bundle.record import Record
from badbatch.bundle.redirect import Redirect
from badbatch.bundle.sources import Source
from badbatch.bundle.step import loss_in
from badbatch.errors import BadInput

Calling = Literal["args", "kwargs", "one"]
KEYS = (
    *("model", "model_kwargs", "state_dict", "inputs", "targets", "loss_fn", "method", "step"),
    *("backward", "rng_state", "cuda_rng_state", "autocast", "globals"),
)


@dataclass(frozen=True)
class Bundle:
    stored: Mapping[str, Any]  # the dict as the user saved it
    model: Any  # built, if `stored` names a factory, and with its weights loaded
    calling: Calling
    gpu_storages: frozenset[int] = frozenset()  # of the tensors that were saved from a GPU
    versions: Mapping[str, str] = field(default_factory=dict)  # of packages, where it was saved
    notes: tuple[str, ...] = ()  # for the report
    redirect: Redirect = field(default_factory=lambda: Redirect("cpu"))  # it was loaded under this
    script: Source | None = None  # what has run as `__main__`
    record: Record | None = None  # if `badbatch.save` wrote it

    @property
    def batch(self) -> dict[str, Any]:
        return {key: self.stored[key] for key in ("inputs", "targets") if key in self.stored}

    @property
    def autocast(self) -> torch.dtype | None:
        name = self.stored.get("autocast")
        return getattr(torch, str(name).removeprefix("torch."), None) if name else None

    @property
    def stateful(self) -> list[Any]:
        return [self.model, *map(self.stored.get, ("loss_fn", "step", "globals"))]

    def was_on_gpu(self, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor) and internals.has_values(value)
        return is_tensor and value.untyped_storage().data_ptr() in self.gpu_storages

    def gpu_attributes(self) -> list[tuple[str, str]]:
        """The tensors saved from a GPU that are no parameter or buffer, by module and name."""
        named = self.model.named_modules() if isinstance(self.model, torch.nn.Module) else ()
        return [
            (path, name)
            for path, module in named
            for name, value in vars(module).items()
            if self.was_on_gpu(value)
        ]

    def modules(self) -> dict[int, str]:
        named = self.model.named_modules() if isinstance(self.model, torch.nn.Module) else ()
        return {id(module): name for name, module in named}

    def run(self, batch: Mapping[str, Any], device: torch.device) -> None:
        """One step on `batch`. `emit.reproducer` writes the same steps as source."""
        stored, inputs = self.stored, batch["inputs"]
        vars(sys.modules["__main__"]).update(stored.get("globals") or {})
        precision = torch.autocast(device.type, self.autocast) if self.autocast else None
        with precision or contextlib.nullcontext():
            if stored.get("step"):
                result = stored["step"](self.model, inputs)
            else:
                args, kwargs = _arguments(inputs, self.calling)
                result = _entry(self.model, stored)(*args, **kwargs)
            if stored.get("loss_fn") is not None:
                result = stored["loss_fn"](result, batch["targets"])
        if stored.get("backward") and torch.is_tensor(loss := loss_in(result)):
            loss.backward()


def natural_calling(inputs: Any) -> Calling:
    return "args" if type(inputs) is tuple else "kwargs" if isinstance(inputs, Mapping) else "one"


def calling_for(model: Any, stored: Mapping[str, Any]) -> Calling:
    """The natural reading of `inputs`, or the other one where only that fits the signature."""
    inputs = stored["inputs"]
    natural = natural_calling(inputs)
    if stored.get("step"):
        return "one"
    entry = _entry(model, stored)
    try:
        signature = inspect.signature(
            entry.forward if isinstance(entry, torch.nn.Module) else entry
        )
    except (TypeError, ValueError):
        return natural  # a built-in or scripted callable does not say what it takes
    other: Calling = "args" if natural == "one" and isinstance(inputs, list | tuple) else "one"
    complaints = []
    for calling in (natural, other):
        args, kwargs = _arguments(inputs, calling)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            complaints.append(error)
        else:
            return calling
    raise misfit(inputs, f"the model takes ({', '.join(signature.parameters)}): {complaints[0]}")


def misfit(inputs: Any, reason: str) -> BadInput:
    if isinstance(inputs, Mapping):
        given = f"a mapping of {', '.join(map(str, inputs))}"
    else:
        size = f" of {len(inputs)}" if isinstance(inputs, list | tuple) else ""
        given = f"a {type(inputs).__name__}{size}"
    return BadInput(
        "signature_mismatch",
        f"The inputs do not fit the model's signature. They are {given}, and {reason}.",
        "Save `inputs` as a tuple of the model's arguments, or a dict of its keyword arguments.",
    )


def _entry(model: Any, stored: Mapping[str, Any]) -> Callable[..., Any]:
    entry: Callable[..., Any] = getattr(model, stored["method"]) if stored.get("method") else model
    return entry


def _arguments(inputs: Any, calling: Calling) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if calling == "kwargs":
        return (), dict(inputs)
    return (tuple(inputs) if calling == "args" else (inputs,)), {}
