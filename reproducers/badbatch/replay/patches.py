"""Changes to a model that hold for one trial. They leave the model as it was."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from badbatch.batch.nested import map_tensors
from badbatch.contract.failure import Failure
from badbatch.hooks import internals
from badbatch.hooks.operators import Call
from badbatch.hooks.redirect import replaced
from badbatch.hooks.sites import site_of, stack

Weights = Mapping[int, str]  # the names of the model's tensors, by the address of their storage

EPSILON = 1e-6
# The argument of each function that must not be 0.
_NOT_ZERO = dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "pow", "reciprocal"), 0)
_NOT_ZERO |= {"div": 1, "true_divide": 1, "truediv": 1, "itruediv": 1, "rdiv": 0, "rtruediv": 0}
_ARCS = ("acos", "asin", "arccos", "arcsin")
# The dimension of each loss's first argument that runs along the classes.
_CLASS_DIMS = {"aten.nll_loss_forward": -1, "aten.nll_loss2d_forward": 1, "aten.ctc_loss": -1}
_LOOKUPS = ("aten.embedding", "aten._embedding_bag", "aten.index", "aten.index_select")


class Patch:
    """A change to a trial. A subclass overrides the methods that it needs; the rest do nothing."""

    def around(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """Holds for the whole step."""
        return contextlib.nullcontext()

    def while_batching(self, call: Call, patterns: Collection[str]) -> Call:
        """Changes a call by which the batch's containers join leaves of these patterns."""
        return call

    def before_check(self, call: Call) -> Call:
        """Changes a call that has a rule. That is above autograd, where the guard is."""
        return call

    def forgives(self, failure: Failure) -> bool:
        """Whether the guard's repair of this violation is the change, so that it is no failure."""
        return False

    def before_kernel(self, call: Call, weights: Weights) -> Call:
        """Changes any call, below autograd."""
        return call


@dataclass(frozen=True)
class LargerTable(Patch):
    """Gives `new_rows` to each table of `rows` rows that is looked up."""

    rows: int
    new_rows: int

    def before_check(self, call: Call) -> Call:
        if call.name.removesuffix("_forward_only") not in _LOOKUPS:
            return call
        table = call.args[0]
        is_table = table.is_floating_point() and table.shape[:1] == (self.rows,)
        return call.replacing(table, _padded(table, 0, self.new_rows)) if is_table else call


@dataclass(frozen=True)
class MoreClasses(Patch):
    """Gives `new_classes` to each loss of `classes` classes, as a wider output layer would."""

    classes: int
    new_classes: int

    def before_check(self, call: Call) -> Call:
        if (dim := _CLASS_DIMS.get(call.name)) is None or call.args[0].shape[dim] != self.classes:
            return call
        if (weight := call.named().get("weight")) is not None:
            call = call.replacing(weight, _padded(weight, 0, self.new_classes))
        return call.replacing(call.args[0], _padded(call.args[0], dim, self.new_classes))


@dataclass(frozen=True)
class IgnoreIndex(Patch):
    """Passes `ignore_index=label` to each loss that takes it."""

    label: int

    def before_check(self, call: Call) -> Call:
        names = internals.signature(call.operator)[0]
        if "ignore_index" not in names or (at := names.index("ignore_index")) >= len(call.args):
            return call
        return Call(call.operator, (*call.args[:at], self.label, *call.args[at + 1 :]), call.kwargs)


@dataclass(frozen=True)
class Clamped(Patch):
    """Clamps the indices of one call to their range."""

    failure: Failure

    def forgives(self, failure: Failure) -> bool:
        return failure == self.failure


@dataclass(frozen=True)
class Sigmoid(Patch):
    """Takes the input of each binary cross entropy for logits."""

    def before_check(self, call: Call) -> Call:
        is_loss = call.name == "aten.binary_cross_entropy"
        return call.replacing(call.args[0], call.args[0].sigmoid()) if is_loss else call


@dataclass(frozen=True)
class Float32(Patch):
    """Makes each cast to a 16-bit float a cast to float32."""

    def before_kernel(self, call: Call, weights: Weights) -> Call:
        if call.kwargs.get("dtype") not in (torch.float16, torch.bfloat16):
            return call
        return Call(call.operator, call.args, {**call.kwargs, "dtype": torch.float32})


@dataclass(frozen=True)
class FiniteWeights(Patch):
    """Puts 1 wherever a weight or a buffer holds NaN, and in `name` also for infinity."""

    name: str

    def before_kernel(self, call: Call, weights: Weights) -> Call:
        def finite(tensor: torch.Tensor, name: str) -> torch.Tensor:
            bad = ~tensor.isfinite() if name == self.name else tensor.isnan()
            return tensor.masked_fill(bad, 1) if bad.any() else tensor

        return _with_weights_changed(call, weights, finite)


@dataclass(frozen=True)
class SmallWeights(Patch):
    """Scales each weight and buffer down, to at most 0.1."""

    def before_kernel(self, call: Call, weights: Weights) -> Call:
        def small(tensor: torch.Tensor, _: str) -> torch.Tensor:
            finite = tensor.nan_to_num(0, 0, 0)
            return finite / (10 * finite.detach().abs().max()).clamp(min=1)

        return _with_weights_changed(call, weights, small)


@dataclass(frozen=True)
class FewerNewTokens(Patch):
    """Passes `max_new_tokens=count` to each call of `generate`."""

    count: int

    def around(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        def limited(generate: Any) -> Any:
            return lambda *args, **given: generate(*args, **given | {"max_new_tokens": self.count})

        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        generators = [part for part in parts if hasattr(type(part), "generate")]
        return replaced((part, "generate", limited(part.generate)) for part in generators)


@dataclass(frozen=True)
class SetCounter(Patch):
    """Starts the step with another value in an integer attribute or buffer, such as "cache.at"."""

    name: str
    value: int

    @contextlib.contextmanager
    def around(self, model: Any) -> Iterator[None]:
        path, _, name = self.name.rpartition(".")
        owner = model.get_submodule(path)
        old = getattr(owner, name)
        new = torch.full_like(old, self.value) if torch.is_tensor(old) else self.value
        setattr(owner, name, new)
        try:
            yield
        finally:
            setattr(owner, name, old)


@dataclass(frozen=True)
class Unshifted(Patch):
    """Keeps batching from adding to one field, as PyG does to each that it takes for an index."""

    pattern: str

    def while_batching(self, call: Call, patterns: Collection[str]) -> Call:
        if not (call.name == "aten.add" and self.pattern in patterns):
            return call
        return Call(call.operator, (call.args[0], call.args[1] * 0), call.kwargs)


@dataclass(frozen=True)
class Epsilon(Patch):
    """Keeps each root, logarithm, divisor and arc on one line away from its pole."""

    line: str

    def around(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return _Rewriting(self._rewritten)

    def _rewritten(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        if not (name in _NOT_ZERO or name in _ARCS) or site_of(stack(), {}).line != self.line:
            return
        at = _NOT_ZERO.get(name, 0)
        if at < len(args) and torch.is_tensor(value := args[at]):
            args[at] = value.clamp(EPSILON - 1, 1 - EPSILON) if name in _ARCS else value + EPSILON


@dataclass(frozen=True)
class ZeroInfinity(Patch):
    """Passes `zero_infinity=True` to each CTC loss."""

    def around(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return _Rewriting(self._rewritten)

    def _rewritten(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        if name == "ctc_loss":
            kwargs["zero_infinity"] = True


class _Rewriting(TorchFunctionMode):
    """Lets `rewrite` change the arguments of each call of torch, as an edit of that call would."""

    def __init__(self, rewrite: Callable[[str, list[Any], dict[str, Any]], None]) -> None:
        super().__init__()
        self._rewrite = rewrite

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = [*args], {**(kwargs or {})}
        self._rewrite(getattr(func, "__name__", "").strip("_"), args, kwargs)
        return func(*args, **kwargs)


def _with_weights_changed(
    call: Call, weights: Weights, change: Callable[[torch.Tensor, str], torch.Tensor]
) -> Call:
    """Returns the call with `change(tensor, name)` in place of each float weight that it reads."""

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        has_floats = internals.has_values(tensor) and tensor.is_floating_point() and tensor.numel()
        name = weights.get(tensor.untyped_storage().data_ptr()) if has_floats else None
        return change(tensor, name) if name else tensor

    if call.operator.is_view:  # it must go on sharing the weight's storage
        return call
    return Call(call.operator, *map_tensors(changed, (call.args, dict(call.kwargs))))


def _padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    later = tensor.ndim - 1 - dim % tensor.ndim
    return F.pad(tensor, (*(0, 0) * later, 0, size - tensor.shape[dim]))
