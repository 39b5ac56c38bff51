"""`badbatch.shrink`: shrinks a batch from a script or a notebook, as the command does."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from badbatch.client import local_job
from badbatch.contract.errors import BadInput
from badbatch.contract.options import OPTIONS, takes_options
from badbatch.contract.request import DEFAULT_OUT, Request, StrPath
from badbatch.contract.urls import refuse_url
from badbatch.output.display import Report
from badbatch.output.results.files import RESULT_FILES
from badbatch.output.results.folder import claim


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
    refuse_url(out)
    # `model_kwargs` is both an option and a bundle's key. It goes into a bundle that is saved here.
    saved_here = () if _is_path(model, inputs) else ("model_kwargs",)
    options = {name: keys.pop(name) for name in OPTIONS if name in keys and name not in saved_here}
    keywords: dict[str, Any] = {"out": out, "code": code, "state": state, "log": log, **options}
    if server is not None:
        from badbatch.client.remote.client import Client

        client = Client(server, quiet=quiet)
        with _bundle_file(model, inputs, keys) as bundle:
            return client.shrink(bundle, **keywords)
    # The engine starts first, so that it imports torch while the bundle is saved.
    with (
        claim(Path(out), RESULT_FILES) as own,
        local_job.prepared(own, quiet) as run,
        _bundle_file(model, inputs, keys) as bundle,
    ):
        return run(Request.of(bundle, **keywords))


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
