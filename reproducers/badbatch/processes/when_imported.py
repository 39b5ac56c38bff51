"""Changes a library as soon as the script imports it. Importing each one here would take long."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from badbatch.processes.patching import Wrapper, wrapped

Change = Callable[[ModuleType], None]


class ImportHooks:
    """A finder for `sys.meta_path`, which leaves the finding to the others."""

    def __init__(self) -> None:
        self._changes: dict[str, list[Change]] = defaultdict(list)
        self._undo = contextlib.ExitStack()
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        """Takes back all changes."""
        sys.meta_path.remove(self)
        self._undo.close()

    def wrap(self, path: str, wrapper: Wrapper) -> None:
        """Replaces "module:Class.name" with what `wrapper` makes of it, if the module has it."""
        module_name, _, names = path.partition(":")
        *owners, name = names.split(".")

        def change(owner: Any) -> None:
            for each in owners:
                owner = getattr(owner, each, None)
            if hasattr(owner, name):
                self._undo.enter_context(wrapped(owner, name, wrapper))

        self.change(module_name, change)

    def change(self, module_name: str, change: Change) -> None:
        """Calls `change` with the module, now or once it has been imported."""
        if module_name in sys.modules:
            change(sys.modules[module_name])
        else:
            self._changes[module_name].append(change)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._changes:
            return None
        others = (
            x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")
        )
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                for change in self._changes.pop(module.__name__, ()):
                    change(module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec
