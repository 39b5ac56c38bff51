"""Shrinks the batch behind a PyTorch CUDA error."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from badbatch.batch.adapters import register_adapter
    from badbatch.bundle.saving import save
    from badbatch.client.library import shrink
    from badbatch.client.remote.client import Client
    from badbatch.contract.errors import BadbatchError, BadInput
    from badbatch.guards.block import LimitWarning, guard
    from badbatch.guards.registering import register_rule
    from badbatch.guards.violation import Violation
    from badbatch.live.capturing.block import capture
    from badbatch.live.scanning.library import scan
    from badbatch.output.display import Report

__version__ = "0.2.0"
__all__ = [
    "BadInput",
    "BadbatchError",
    "Client",
    "LimitWarning",
    "Report",
    "Violation",
    "capture",
    "guard",
    "register_adapter",
    "register_rule",
    "save",
    "scan",
    "shrink",
]

# Imported on first use, since the command line and the API must start without torch.
_MODULE_OF = {
    "BadInput": "badbatch.contract.errors",
    "BadbatchError": "badbatch.contract.errors",
    "Client": "badbatch.client.remote.client",
    "LimitWarning": "badbatch.guards.block",
    "Report": "badbatch.output.display",
    "Violation": "badbatch.guards.violation",
    "capture": "badbatch.live.capturing.block",
    "guard": "badbatch.guards.block",
    "register_adapter": "badbatch.batch.adapters",
    "register_rule": "badbatch.guards.registering",
    "save": "badbatch.bundle.saving",
    "scan": "badbatch.live.scanning.library",
    "shrink": "badbatch.client.library",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'badbatch' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
