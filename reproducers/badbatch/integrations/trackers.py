"""Keeps a second start of the user's code from showing up as a run in an experiment tracker."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def environment(scratch: Path) -> dict[str, str]:
    """Returns the settings that switch each tracker off, or send its run to `scratch`."""
    return {
        "WANDB_MODE": "disabled",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(scratch / "comet"),
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "CLEARML_CACHE_DIR": str(scratch / "clearml"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",
    }


def wrappers(scratch: Path) -> dict[str, Callable[[Any], Any]]:
    """Returns those that overrule what the script itself tells a tracker, by "module:function"."""
    uri = environment(scratch)["MLFLOW_TRACKING_URI"]
    return {
        "wandb:init": lambda init: lambda *a, **k: init(*a, **k | {"mode": "disabled"}),
        "mlflow:set_tracking_uri": lambda own: functools.wraps(own)(lambda *_, **__: own(uri)),
    }
