"""Changes to a model that hold for one trial. They leave the model as it was."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from badbatch.batch.nested import map_tensors
from badbatch.hooks import internals
from badbatch.hooks.operators import Call
from badbatch.hooks.redirect import replaced

Weights = Mapping[int, str]  # the names of the model's tensors, by the address of their storage


@dataclass(frozen=True)
class LargerTable:
    """Gives each embedding of `rows` rows `new_rows`; with `head`, each loss of as many classes."""

    rows: int
    new_rows: int
    head: bool = False

    def before_check(self, call: Call) -> Call:
        added = self.new_rows - self.rows
        if call.name.startswith(("aten.embedding", "aten._embedding_bag")):
            table = call.args[0]
            if len(table) == self.rows and "backward" not in call.name:
                return call.replacing(table, F.pad(table, (0, 0, 0, added)))
        elif self.head and call.name == "aten.nll_loss_forward":
            scores = call.args[0]
            if scores.shape[-1] == self.rows:
                return call.replacing(scores, F.pad(scores, (0, added)))
        return call


@dataclass(frozen=True)
class IgnoreIndex:
    """Passes `ignore_index=label` to each loss that takes it."""

    label: int

    def before_check(self, call: Call) -> Call:
        names = internals.signature(call.operator)[0]
        if "ignore_index" not in names or (at := names.index("ignore_index")) >= len(call.args):
            return call
        return Call(call.operator, (*call.args[:at], self.label, *call.args[at + 1 :]), call.kwargs)


@dataclass(frozen=True)
class Float32:
    """Makes each cast to a 16-bit float a cast to float32."""

    def before_kernel(self, call: Call, weights: Weights) -> Call:
        if call.kwargs.get("dtype") not in (torch.float16, torch.bfloat16):
            return call
        return Call(call.operator, call.args, {**call.kwargs, "dtype": torch.float32})


@dataclass(frozen=True)
class FiniteWeights:
    """Puts 1 wherever a weight or a buffer holds NaN, and in `name` also for infinity."""

    name: str

    def before_kernel(self, call: Call, weights: Weights) -> Call:
        def finite(tensor: torch.Tensor) -> torch.Tensor:
            if not (internals.has_values(tensor) and tensor.is_floating_point()):
                return tensor
            name = weights.get(tensor.untyped_storage().data_ptr())
            bad = ~tensor.isfinite() if name == self.name else tensor.isnan() if name else None
            return tensor.masked_fill(bad, 1) if bad is not None and bad.any() else tensor

        arguments: Any = map_tensors(finite, (call.args, dict(call.kwargs)))
        return call if call.operator.is_view else Call(call.operator, *arguments)


@dataclass(frozen=True)
class FewerNewTokens:
    """Passes `max_new_tokens=count` to each call of `generate`."""

    count: int

    @contextlib.contextmanager
    def on(self, model: Any) -> Iterator[None]:
        def limited(generate: Any) -> Any:
            return lambda *args, **given: generate(*args, **given | {"max_new_tokens": self.count})

        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        generators = [part for part in parts if hasattr(type(part), "generate")]
        with replaced((part, "generate", limited(part.generate)) for part in generators):
            yield


# The first two apply above autograd, where the guard is, and the next two below it.
Patch = LargerTable | IgnoreIndex | Float32 | FiniteWeights | FewerNewTokens
