"""Notes an operator that the script calls outside its model, such as a loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from badbatch.hooks.operators import Call
from badbatch.live.capturing.generated import Statements


@dataclass(frozen=True)
class OutsideCall:
    operator: str  # "aten.gather.default"
    arguments: dict[str, Any]
    line: str | None
    link: str | None  # for a loss: its first argument in terms of the model's `output`
    caller: tuple[CodeType, int]  # the instruction that made it

    @property
    def name(self) -> str:
        return self.operator.rpartition(".")[0]

    def has_raised(self, error: BaseException) -> bool:
        entry = error.__traceback__
        while entry and (entry.tb_frame.f_code, entry.tb_lasti) != self.caller:
            entry = entry.tb_next
        return entry is not None

    def statements(self, parameters: Sequence[str], arguments: Mapping[str, str]) -> Statements:
        """Returns the call as source, since an operator cannot be pickled."""
        passed = ", ".join(f"{key}={value}" for key, value in arguments.items())
        file, _, line = (self.line or "<string>:1").rpartition(":")
        lines = [f"return torch.ops.{self.operator}({passed})"]
        return Statements(lines, parameters, (file, int(line)), {"torch": "torch"})


def given_arguments(call: Call) -> dict[str, Any]:
    return {
        name: None if isinstance(value, torch.Generator) else value
        for position, (name, value) in enumerate(call.named().items())
        if position < len(call.args) or name in call.kwargs
    }


def takes_only_targets(arguments: Mapping[str, Any]) -> bool:
    """Returns whether a loss has no third tensor with rows, which `targets` would leave uncut."""
    others = {name: value for name, value in list(arguments.items())[2:] if torch.is_tensor(value)}
    return all(name.endswith("weight") and value.ndim < 2 for name, value in others.items())
