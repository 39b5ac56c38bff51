"""Shrinks the batch behind a PyTorch CUDA error."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from badbatch.axes.adapters import register_adapter
    from badbatch.bundle.saving import save
    from badbatch.capturing.block import capture
    from badbatch.guards.block import LimitWarning, guard
    from badbatch.guards.violation import Violation

__version__ = "0.1.0"
__all__ = ["LimitWarning", "Violation", "capture", "guard", "register_adapter", "save"]

# Imported on first use, since the command line and the API must start without torch.
_HOMES = {
    "LimitWarning": "badbatch.guards.block",
    "Violation": "badbatch.guards.violation",
    "capture": "badbatch.capturing.block",
    "guard": "badbatch.guards.block",
    "register_adapter": "badbatch.axes.adapters",
    "save": "badbatch.bundle.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'badbatch' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
