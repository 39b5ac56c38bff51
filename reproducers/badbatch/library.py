"""`badbatch.shrink`: shrinks a batch from a script or a notebook, as the command does."""

import contextlib
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from badbatch.emit.display import Report, shown
from badbatch.emit.terminal import ProgressLine
from badbatch.errors import BadInput
from badbatch.options import OPTIONS, takes_options
from badbatch.request import DEFAULT_OUT, Request, StrPath
from badbatch.supervisor import EngineProcess

INTERRUPT_GRACE_SECONDS = 30


@takes_options
def shrink(
    model: Any,
    inputs: Any = None,
    *,
    out: StrPath = DEFAULT_OUT,
    code: StrPath | Iterable[StrPath] = (),
    state: StrPath | Iterable[StrPath] | None = None,
    log: StrPath | None = None,
    server: str | None = None,
    quiet: bool = False,
    **keys: Any,
) -> Report:
    """Finds the smallest part of `inputs` that `model` fails on, and writes its files to `out`.

    `keys` are a bundle's other keys, such as `targets`, `loss_fn` and `backward`. In place of a
    model and its inputs, give a bundle's dict or path. The replays run on a copy, in another
    process or on `server`. Ctrl-C ends the search, and keeps the best so far.
    """
    # `model_kwargs` is both an option and a bundle's key. It goes into a bundle that is saved here.
    saved_here = () if _is_path(model, inputs) else ("model_kwargs",)
    options = {name: keys.pop(name) for name in OPTIONS if name in keys and name not in saved_here}
    keywords: dict[str, Any] = {"out": out, "code": code, "state": state, "log": log, **options}
    if server is not None:
        from badbatch.remote.client import Client

        client = Client(server, quiet=quiet)
        with _bundle_file(model, inputs, keys) as bundle:
            return client.shrink(bundle, **keywords)
    # The engine starts first, so that it imports torch while the bundle is saved.
    with EngineProcess() as engine, _bundle_file(model, inputs, keys) as bundle:
        return run_interactively(engine, Request.of(bundle, **keywords), Path(out), quiet)


def run_interactively(engine: EngineProcess, request: Request, out: Path, quiet: bool) -> Report:
    """Runs a request with a progress line, and stops the search at the first Ctrl-C.

    `out` is the result folder as the user wrote it, for the summary to show.
    """
    request = replace(request, verbose=logging.getLogger("badbatch").isEnabledFor(logging.DEBUG))
    stoppable = _on_first_interrupt(lambda: engine.stop(INTERRUPT_GRACE_SECONDS))
    with ProgressLine.on_stderr(quiet) as line, stoppable:
        return shown(engine.run(request, line.show), out)


def _is_path(model: Any, inputs: Any) -> bool:
    return inputs is None and isinstance(model, str | os.PathLike)


@contextlib.contextmanager
def _bundle_file(model: Any, inputs: Any, keys: Mapping[str, Any]) -> Iterator[StrPath]:
    """Yields the path of the bundle. Live objects are first saved to a temporary file."""
    if _is_path(model, inputs):
        if keys:
            message = f"`{next(iter(keys))}` cannot be added to a bundle that is already saved."
            raise BadInput("bad_option", message, "Save it in the bundle, or give live objects.")
        yield model
        return
    is_bundle = isinstance(model, Mapping)
    if inputs is None and not is_bundle:
        remedy = "Call `badbatch.shrink(model, inputs)`, or give a bundle's dict or path."
        raise BadInput("no_inputs", "There are no inputs to shrink.", remedy)
    from badbatch.bundle.saving import save  # a path alone needs no torch in this process

    bundle = dict(model) if is_bundle else {"model": model}
    if inputs is not None:
        bundle["inputs"] = inputs
    with tempfile.TemporaryDirectory(prefix="badbatch-") as folder:
        yield save(bundle, Path(folder, "bundle.pt"), **keys)


@contextlib.contextmanager
def _on_first_interrupt(act: Callable[[], None]) -> Iterator[None]:
    """Calls `act` at the first Ctrl-C; a second one raises. Off the main thread, does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        act()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        # None stands for a handler that was not set from Python, and cannot be put back.
        signal.signal(signal.SIGINT, signal.default_int_handler if before is None else before)
