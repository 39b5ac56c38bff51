"""Turns an operator that was called outside the model into a function that a bundle can hold."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from badbatch.batch.nested import tensors_in
from badbatch.hooks.operators import Call
from badbatch.live.capturing import generated

LOSSES = (
    *("cross_entropy_loss", "nll_loss_nd", "nll_loss", "ctc_loss", "kl_div", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "mse_loss", "l1_loss", "smooth_l1_loss"),
    "huber_loss",
)

_SOURCE = '''\
"""One call of your script."""

import torch

CALL = {call!r}

# It keeps the number of its line, so that a failure points into your own file.
exec(compile("\\n" * {blank_lines} + CALL, {file!r}, "exec"))


def step(*args, **kwargs):
    return {name}(*args, **kwargs)
'''


@dataclass(frozen=True)
class OutsideCall:
    operator: str  # "aten.gather.default"
    arguments: dict[str, Any]
    line: str | None
    link: str | None  # for a loss: its first argument in terms of the model's `output`

    @property
    def name(self) -> str:
        return self.operator.rpartition(".")[0]


def given_arguments(call: Call) -> dict[str, Any]:
    return {
        name: None if isinstance(value, torch.Generator) else value
        for position, (name, value) in enumerate(call.named().items())
        if position < len(call.args) or name in call.kwargs
    }


def is_loss(call: Call) -> bool:
    return call.name.removeprefix("aten.") in LOSSES


def takes_only_targets(arguments: Mapping[str, Any]) -> bool:
    """Returns whether a loss has no third tensor with rows, which `targets` would leave uncut."""
    others = {name: value for name, value in list(arguments.items())[2:] if torch.is_tensor(value)}
    return all(name.endswith("weight") and value.ndim < 2 for name, value in others.items())


def as_model(call: OutsideCall, folder: Path) -> dict[str, Any]:
    """Returns a bundle's `model` and `inputs` that make this call alone."""
    names = {name: "input" if name == "self" else name for name in call.arguments}
    values = {names[name]: value for name, value in call.arguments.items()}
    inputs = {name: value for name, value in values.items() if [*tensors_in(value)]}
    function = _defined("call", [*values], names, call, folder)
    constants = {name: value for name, value in values.items() if name not in inputs}
    return {"model": functools.partial(function, **constants), "inputs": inputs}


def as_loss(call: OutsideCall, folder: Path) -> dict[str, Any]:
    """Returns a bundle's `loss_fn` and `targets` that make this call on the model's output."""
    first, second, *rest = call.arguments
    names = {first: str(call.link), second: "targets", **{name: name for name in rest}}
    function = _defined("loss_fn", ["output", "targets", *rest], names, call, folder)
    constants = {name: call.arguments[name] for name in rest}
    return {"loss_fn": functools.partial(function, **constants), "targets": call.arguments[second]}


def _defined(
    name: str, parameters: list[str], arguments: Mapping[str, str], call: OutsideCall, folder: Path
) -> Any:
    """Defines a function that makes the call, in a file, since an operator cannot be pickled."""
    passed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    file, _, line = (call.line or "<string>:1").rpartition(":")
    source = _SOURCE.format(
        call=f"def {name}({', '.join(parameters)}): return torch.ops.{call.operator}({passed})",
        name=name,
        blank_lines=int(line) - 1,
        file=file,
    )
    return generated.module(source, folder).step
