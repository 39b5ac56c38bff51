"""PEFT, which puts adapters into another model."""

import sys
from typing import Any

from badbatch.integrations.offers import Recipe, is_instance


def _with_adapter(value: Any) -> Recipe | None:
    if not is_instance(value, "peft", "PeftModel"):
        return None
    build = sys.modules["peft"].get_peft_model
    return Recipe(build, (value.get_base_model(), value.active_peft_config))


RECIPES = [_with_adapter]
