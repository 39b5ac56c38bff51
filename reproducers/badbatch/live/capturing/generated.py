"""Defines code that capture has written in a module with a file, so that a bundle can embed it."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_NAME = "captured_step"


def module(source: str, folder: Path) -> ModuleType:
    file = folder / f"{_NAME}.py"
    file.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(_NAME, file)
    assert spec is not None
    made = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(made))
    return made


def forget() -> None:
    sys.modules.pop(_NAME, None)
