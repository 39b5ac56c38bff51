"""Gives a failure of a model an id that stays the same for any batch and any line number."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from torch import nn

from badbatch.contract.failure import Failure

LENGTH = 16


def fingerprint(failure: Failure, statements: Sequence[str], model: Any) -> str:
    """Returns the id. A model counts as the same if its layers have the same paths and classes."""
    if isinstance(model, nn.Module):
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
    else:
        layers = [("", getattr(model, "__qualname__", type(model).__name__))]
    described = json.dumps([failure.kind, failure.op, failure.module, statements, layers])
    return hashlib.sha256(described.encode()).hexdigest()[:LENGTH]
