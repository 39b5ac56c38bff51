"""The functions that reproducers embed as source. They may use nothing of badbatch."""

import ast
import atexit
import contextlib
import json
import linecache
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch


def failure_of(step: Callable[[], None], repeats: int) -> dict[str, Any] | None:
    """Runs `step` until it raises. Returns the error, and the model's part that it came from."""
    for _ in range(repeats):
        arguments, sys.argv = sys.argv, sys.argv[:1]  # your code may call `parse_args`
        try:
            step()
            wait_for_device()
        except (Exception, SystemExit) as error:
            scopes = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
            model = scopes[1].get("model")
            parts = model.named_modules() if isinstance(model, torch.nn.Module) else ()
            names = {id(part): name for name, part in parts}
            stack = [names[id(s["self"])] for s in scopes if id(s.get("self")) in names]
            return {
                "error": type(error).__name__,
                "message": str(error),
                "module": stack[-1] if stack else "",
                "details": traceback.format_exc(),
            }
        finally:
            sys.argv = arguments
    return None


def wait_for_device() -> None:
    """Synchronises with the GPU, which otherwise reports an error only at a later call."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def failure_in_child(
    step: Callable[[], None], repeats: int, timeout: float
) -> dict[str, Any] | None:
    """Runs the function in a new process, so that a crash or a CUDA error spares this one."""
    command = [sys.executable, __file__, step.__name__, str(repeats)]
    env = {**os.environ, "CUDA_LAUNCH_BLOCKING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(command, capture_output=True, env=env, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return {"error": "hang", "message": "", "details": f"No end within {timeout} s."}
    said = done.stderr.decode(errors="replace")
    if answer := re.search(rb"^outcome: (.*)$", done.stdout, re.MULTILINE):
        failure = json.loads(answer[1])
        return failure and {**failure, "message": f"{failure['message']}\n{said}"}
    status = done.returncode
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return {"error": how, "message": said, "details": f"The process ended with {how}.\n{said}"}


def answer_parent() -> None:
    outcome = failure_of(globals()[sys.argv[1]], int(sys.argv[2]))
    if outcome and (lasting := failure_of(wait_for_device, 1)):
        # cuBLAS and cuDNN report a status of their own for an assert that came before them.
        outcome["message"] += f"\n{lasting['message']}"
    print(f"\noutcome: {json.dumps(outcome)}", flush=True)
    os._exit(0)  # a dead CUDA context can abort an orderly exit


def is_expected(failure: dict[str, Any], expected: dict[str, Any]) -> bool:
    same = all(
        failure.get(key, value) == value for key, value in expected.items() if key != "message"
    )
    return same and re.search(expected["message"], failure["message"]) is not None


def assert_reproduces(failure: dict[str, Any] | None, expected: dict[str, Any]) -> None:
    if failure is None:
        pytest.fail("Nothing failed: the failure no longer reproduces.", pytrace=False)
    if not is_expected(failure, expected):
        pytest.fail(f"It failed in another way:\n{failure['details']}", pytrace=False)


def assert_fixed(failure: dict[str, Any] | None, expected: dict[str, Any]) -> None:
    if failure is not None:
        how = "The failure is still there" if is_expected(failure, expected) else "Another error"
        pytest.fail(f"{how}:\n{failure['details']}", pytrace=False)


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
        yours = {name_of(node): node for node in ast.parse(Path(file).read_bytes()).body}
        for number, node in enumerate(tree.body):
            if (name := name_of(node)) and name in yours:
                tree.body[number] = yours[name]
                vars(tree.body[number])["decorator_list"] = getattr(node, "decorator_list", [])
    lines = (Path(file).read_text("utf-8", "replace") if Path(file).is_file() else text).splitlines(
        True
    )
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


def zeros_but(shape: list[int], dtype: torch.dtype, values: dict[Any, Any]) -> torch.Tensor:
    tensor = torch.zeros(shape, dtype=dtype)
    for at, value in values.items():
        tensor[at] = value
    return tensor


def require_minimal() -> None:
    if not Path(__file__).with_name("minimal.pt").exists():
        pytest.skip(
            "This failure needs more values than fit here: put minimal.pt beside this file."
        )


def load_minimal() -> Any:
    try:
        return torch.load(
            Path(__file__).with_name("minimal.pt"), "cpu", weights_only=False, mmap=True
        )
    except ModuleNotFoundError as error:
        pytest.skip(f"minimal.pt cannot be loaded here: {error}")


def load_fitting(model: Any, weights: dict[str, Any]) -> None:
    """Leaves out weights that no longer fit, since resizing a layer is a common fix."""
    shapes = {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}
    fitting = {k: v for k, v in weights.items() if shapes.get(k) == getattr(v, "shape", None)}
    model.load_state_dict(fitting, strict=False)
