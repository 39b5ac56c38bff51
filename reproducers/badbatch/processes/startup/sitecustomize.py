"""Runs at the start of each Python process of a job, and waits for `import torch`.

The process may be of another environment, so this imports nothing until then.
"""

import os
import sys

_VARIABLE = "BADBATCH_ATTACH"  # as `bootstrap` sets it


class _AfterTorch:
    """A finder that leaves the finding to the others."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch" or _VARIABLE not in os.environ:
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module):  # type: ignore[no-untyped-def]
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _attach()

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _attach() -> None:
    try:
        __import__("badbatch.processes.bootstrap", fromlist=["attach"]).attach()
    except Exception as error:
        sys.stderr.write(f"badbatch: {sys.executable} runs unwatched: {error!r}\n")


def _run_the_users_own() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_users_own()
