"""Reaches every Python process that a command starts, through the environment that they inherit."""

import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

VARIABLE = "BADBATCH_ATTACH"
_FOLDER = str(Path(__file__).with_name("startup"))


def settings(environment: Mapping[str, str], module: str, *arguments: object) -> dict[str, str]:
    """Returns the variables by which each process calls `attach` of this module of ours.

    It does so once it has imported torch, with these `arguments` by way of JSON.
    """
    users = [x for x in environment.get("PYTHONPATH", "").split(os.pathsep) if x != _FOLDER]
    path = [_FOLDER, *users] if any(users) else [_FOLDER]
    return {VARIABLE: json.dumps([module, *arguments]), "PYTHONPATH": os.pathsep.join(path)}


def attach() -> None:
    module, *arguments = json.loads(os.environ[VARIABLE])
    importlib.import_module(module).attach(*arguments)
