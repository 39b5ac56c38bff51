"""Hugging Face Diffusers, whose models and schedulers keep their arguments as a config."""

import inspect
from typing import Any

from badbatch.integrations.offers import Recipe, is_instance


def _from_config(value: Any) -> Recipe | None:
    if not is_instance(value, "diffusers.configuration_utils", "ConfigMixin"):
        return None
    known = inspect.signature(type(value).__init__).parameters
    changed = {k: x for k, x in value.config.items() if k in known and x != known[k].default}
    return Recipe(type(value), (), changed)


RECIPES = [_from_config]
