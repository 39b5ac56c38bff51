"""A step as a typed value, parsed once from the dict that a bundle stores."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from badbatch.batch.tree import Node, parse
from badbatch.bundle.step import backends
from badbatch.bundle.step.placement import Placement, placement_of
from badbatch.contract.errors import BadInput

Calling = Literal["args", "kwargs", "one"]  # model(*inputs), model(**inputs) or model(inputs)
GradMode = Literal["no_grad", "inference_mode"]

BATCH_KEYS = ("inputs", "targets")
STATEFUL_KEYS = ("loss_fn", "step", "globals")  # like the model, these may hold tensors
KEYS = (
    *("model", "model_kwargs", "state_dict", *BATCH_KEYS, "loss_fn", "method", "step", "backward"),
    *("rng_state", "cuda_rng_state", "autocast", "grad_mode", "backends", "on_gpu", "globals"),
    *("check_finite", "compiled"),
)


@dataclass(frozen=True)
class Step:
    """Everything needed to run the failing code again. `step.source` turns it into Python."""

    stored: Mapping[str, Any]  # the keys that it was parsed from, which its source reads
    model: Any  # built, if `stored` names a factory, and with its weights loaded
    calling: Calling
    method: str | None
    backward: bool
    grad_mode: GradMode | None
    autocast: torch.dtype | None
    backends: Mapping[str, Any]
    placement: Placement
    runs_compiled: bool = False  # otherwise what `compiled` names runs eagerly

    @property
    def batch(self) -> dict[str, Any]:
        return {key: self.stored[key] for key in BATCH_KEYS if key in self.stored}

    @property
    def stateful(self) -> list[Any]:
        return [self.model, *map(self.stored.get, STATEFUL_KEYS)]

    def has(self, key: str) -> bool:
        return self.stored.get(key) is not None

    def batch_tree(self) -> Node:
        return parse(self.batch, self.calling == "args")

    def without_batch(self) -> dict[str, Any]:
        return {key: value for key, value in self.stored.items() if key not in BATCH_KEYS}

    def modules(self) -> dict[int, str]:
        """Returns the path of each of the model's modules, by its id."""
        named = self.model.named_modules() if isinstance(self.model, torch.nn.Module) else ()
        return {id(module): name for name, module in named}

    def classes(self) -> dict[str, str]:
        """Returns the class of each module below the root, by its path."""
        named = self.model.named_modules() if isinstance(self.model, torch.nn.Module) else ()
        return {name: type(module).__name__ for name, module in named if name}


def parse_step(model: Any, stored: Mapping[str, Any], gpu_storages: Collection[int]) -> Step:
    """Checks a bundle's dict, and returns its step.

    `gpu_storages` holds the addresses of the storages that were saved from a GPU.
    """
    _check(model, stored)
    used = {key: value for key, value in stored.items() if key in KEYS and key != "on_gpu"}
    placement = placement_of(
        [model, *map(stored.get, STATEFUL_KEYS)],
        [*map(stored.get, BATCH_KEYS)],
        stored.get("on_gpu") or {},
        gpu_storages,
    )
    if placement.model is not None:  # the batch's entry is written anew for each cut of it
        used["on_gpu"] = {"model": list(placement.model)}
    return Step(
        used,
        model,
        _calling(model, stored),
        stored.get("method") or None,
        bool(stored.get("backward")),
        stored.get("grad_mode"),
        _autocast(stored.get("autocast")),
        dict(stored.get("backends") or {}),
        placement,
    )


def grad_mode() -> GradMode | None:
    """Returns the mode that this thread is in, or None where gradients are recorded."""
    if torch.is_inference_mode_enabled():
        return "inference_mode"
    return None if torch.is_grad_enabled() else "no_grad"


def natural_calling(inputs: Any) -> Calling:
    return "args" if type(inputs) is tuple else "kwargs" if isinstance(inputs, Mapping) else "one"


def misfit(inputs: Any, reason: str) -> BadInput:
    """Returns the error for inputs that the model cannot be called with."""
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


def bad_key(key: str, value: Any, expected: str) -> BadInput:
    shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
    return BadInput("bad_bundle", f"The bundle's `{key}` is {shown[:200]}.", f"Give {expected}.")


def require_targets(stored: Mapping[str, Any]) -> None:
    if stored.get("loss_fn") is not None and "targets" not in stored:
        raise BadInput("no_targets", "The bundle has a `loss_fn` and no `targets`.", "Add them.")


def _calling(model: Any, stored: Mapping[str, Any]) -> Calling:
    """Returns the natural reading of `inputs`, or the other where only that fits the signature."""
    if stored.get("step"):
        return "one"
    inputs = stored["inputs"]
    natural = natural_calling(inputs)
    entry = getattr(model, stored["method"]) if stored.get("method") else model
    try:
        signature = inspect.signature(
            entry.forward if isinstance(entry, torch.nn.Module) else entry
        )
    except (TypeError, ValueError):
        return natural  # a built-in or scripted callable does not say what it takes
    other: Calling = "args" if natural == "one" and isinstance(inputs, list | tuple) else "one"
    complaints = []
    for calling in (natural, other):
        try:
            if calling == "kwargs":
                signature.bind(**inputs)
            else:
                signature.bind(*(inputs if calling == "args" else [inputs]))
        except TypeError as error:
            complaints.append(error)
        else:
            return calling
    raise misfit(inputs, f"the model takes ({', '.join(signature.parameters)}): {complaints[0]}")


def _autocast(name: Any) -> torch.dtype | None:
    if not name:
        return None
    dtype: torch.dtype | None = getattr(torch, str(name).removeprefix("torch."), None)
    if dtype not in (torch.float16, torch.bfloat16):
        raise bad_key("autocast", name, '"float16" or "bfloat16"')
    return dtype


def _check(model: Any, stored: Mapping[str, Any]) -> None:
    method = stored.get("method")
    if method and not (isinstance(method, str) and callable(getattr(model, method, None))):
        raise bad_key("method", method, f"the name of a method of {type(model).__name__}")
    if not (callable(model) or method or stored.get("step")):
        raise bad_key("model", model, 'a module, a callable or "package.module:factory"')
    for key, (is_valid, expected) in _OPTIONAL_KEYS.items():
        if stored.get(key) is not None and not is_valid(stored[key]):
            raise bad_key(key, stored[key], expected)
    require_targets(stored)


def _is_rng_state(state: Any) -> bool:
    try:
        torch.Generator().set_state(state)
    except (RuntimeError, TypeError):
        return False
    return True


def _is_cuda_rng_state(state: Any) -> bool:
    """A seed and an offset of 8 bytes each. Old releases put 800 bytes of filler before them."""
    return torch.is_tensor(state) and state.dtype is torch.uint8 and state.shape in ((16,), (816,))


def _is_grad_mode(mode: Any) -> bool:
    return isinstance(mode, str) and mode in ("no_grad", "inference_mode")


def _is_flags(flags: Any) -> bool:
    return isinstance(flags, Mapping) and all(backends.is_valid(*each) for each in flags.items())


def _is_options(parts: Any) -> bool:
    return isinstance(parts, Mapping) and all(isinstance(x, Mapping) for x in parts.values())


def _is_callable(value: Any) -> bool:
    return callable(value)  # with `callable` itself in the table below, mypy misreads its type


def _is_tensor_lists(parts: Any) -> bool:
    return isinstance(parts, Mapping) and all(
        isinstance(part, list) and all(map(torch.is_tensor, part)) for part in parts.values()
    )


_OPTIONAL_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "loss_fn": (_is_callable, "a callable"),
    "step": (_is_callable, "a callable"),
    "rng_state": (_is_rng_state, "what `torch.get_rng_state()` returns"),
    "cuda_rng_state": (_is_cuda_rng_state, "what `torch.cuda.get_rng_state()` returns"),
    "grad_mode": (_is_grad_mode, '"no_grad" or "inference_mode"'),
    "backends": (_is_flags, f"a dict of values for any of {', '.join(backends.FLAGS)}"),
    "compiled": (_is_options, 'a dict of options for `torch.compile`, under "model" or "step"'),
    "on_gpu": (_is_tensor_lists, 'a dict with lists of tensors under "model" and "batch"'),
}
