"""The functions that the file embeds as source. They may use nothing of badbatch."""

import ast
import atexit
import contextlib
import linecache
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest


def error_of(step: Callable[[], None]) -> str:
    """Runs it in a new process, since the failure may leave this one unusable."""
    code = f"import runpy; runpy.run_path({__file__!r})[{step.__name__!r}]()"
    paths = os.pathsep.join(sys.path)
    env = dict(os.environ, CUDA_LAUNCH_BLOCKING="1", PYTHONPATH=paths)
    child = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
    said = child.stderr.decode(errors="replace")
    if skipped := re.search("^Skipped: (.*)", said, re.MULTILINE):
        pytest.skip(skipped[1])
    return f"{said}exit status {child.returncode}." if child.returncode else ""


def import_from(sources: dict[str, str]) -> None:
    """Makes the embedded code importable. Your own comes first where it is present."""
    folder = Path(tempfile.mkdtemp(prefix="reproducer-"))
    remove_at_exit(folder)
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(errors="surrogateescape"))
    sys.path += [os.getcwd(), str(folder)]
    data = [name for name in sources if not name.endswith(".py")]
    if data and not any(map(os.path.exists, data)):  # the code may open them by a relative path
        os.chdir(folder)


def remove_at_exit(folder: Path) -> None:
    """Has another process remove the folder when this one ends, since a crash skips `atexit`."""
    waits = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"
    remover = subprocess.Popen([sys.executable, "-IS", "-c", waits, folder], stdin=subprocess.PIPE)

    @atexit.register
    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        remover.kill()  # a fork of this process may still hold its pipe
        remover.communicate()


@contextlib.contextmanager
def as_main(file: str, text: str) -> Iterator[dict[str, Any]]:
    """Defines what the model needs from your script, which cannot be imported without running.

    Where the script is in the working folder, its classes, functions and constants replace their
    copies.
    """
    tree, script = ast.parse(text), types.ModuleType("__main__")
    if Path(file).is_file():
        text = Path(file).read_text("utf-8", "replace")
        yours = {name_of(node): node for node in ast.parse(Path(file).read_bytes()).body}
        for number, node in enumerate(tree.body):
            if (name := name_of(node)) and name in yours:
                tree.body[number] = yours[name]
                vars(tree.body[number])["decorator_list"] = getattr(node, "decorator_list", [])
    lines = text.splitlines(keepends=True)
    linecache.cache[file] = (0, None, lines, file)  # Triton reads a kernel's source from here
    script.__file__, before = file, sys.modules["__main__"]
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    try:
        exec(compile(tree, file, "exec"), vars(script))
        yield vars(script)
    finally:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = before


def name_of(statement: ast.stmt) -> str | None:
    """Returns what a definition defines, or what a statement sets to a literal."""
    if isinstance(statement, ast.Assign):
        with contextlib.suppress(ValueError, TypeError):
            ast.literal_eval(statement.value)
            return f"{ast.unparse(statement.targets[0])} ="
    return getattr(statement, "name", None)


def load_fitting(model: Any, weights: dict[str, Any]) -> None:
    """Leaves out weights that no longer fit, since resizing a layer is a common fix."""
    shapes = {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}
    fitting = {k: v for k, v in weights.items() if shapes.get(k) == getattr(v, "shape", None)}
    model.load_state_dict(fitting, strict=False)
