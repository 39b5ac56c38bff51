"""PEFT, which puts adapters into another model."""

import sys
from typing import Any

from badbatch.integrations.offers import Recipe


def _with_adapter(value: Any) -> Recipe | None:
    peft = sys.modules.get("peft")
    if not (peft and isinstance(value, peft.PeftModel)):
        return None
    return Recipe(peft.get_peft_model, (value.get_base_model(), value.active_peft_config))


RECIPES = [_with_adapter]
