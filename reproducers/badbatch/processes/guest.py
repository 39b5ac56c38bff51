"""Prepares a Python process that `shelter` has started, before any code of the user's runs."""

import functools
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from badbatch.integrations import trackers
from badbatch.processes import libc, permit, refusals
from badbatch.processes.file_gate import landlock_abi
from badbatch.processes.patching import Wrapper, around
from badbatch.processes.refusals import Refusal
from badbatch.processes.shadow_files import ShadowFiles
from badbatch.processes.when_imported import ImportHooks

SCRATCH_VARIABLE = "BADBATCH_SCRATCH"
WRITABLE_FILE = "writable.json"
FLAT_TRITON_CACHE = {"TRITON_CACHE_MANAGER": "badbatch.processes.triton_cache:FlatCache"}

_SET_PARENT_DEATH_SIGNAL = 1
_CHANGING_METHODS = ("PUT", "DELETE", "PATCH")
_CHANGING_POSTS = ("?delete", "?uploads", "/upload/")  # of S3 and of Google Cloud Storage
_CREDENTIALS = "/latest/api/token"  # which an EC2 instance asks for with a PUT


def is_sheltered() -> bool:
    return SCRATCH_VARIABLE in os.environ


def refusal_behind(error: BaseException) -> Refusal | None:
    """Returns what the shelter has refused this process, if that may have caused the error."""
    return refusals.behind(error, Path(os.environ[SCRATCH_VARIABLE])) if is_sheltered() else None


@functools.cache
def settle_in() -> None:
    """Redirects writes and switches trackers off, if this process is in a shelter."""
    if not is_sheltered():
        return
    scratch, hooks = Path(os.environ[SCRATCH_VARIABLE]), ImportHooks()
    writable = json.loads((scratch / WRITABLE_FILE).read_text())
    ShadowFiles(scratch, [*map(Path, writable)]).install(hooks)
    for path, wrapper in trackers.wrappers(scratch).items():
        hooks.wrap(path, wrapper)
    _refuse_uploads(hooks, scratch)
    _carry_permits(hooks)
    if sys.platform == "linux" and landlock_abi() == 1:  # it refuses every rename across folders
        os.environ.update(FLAT_TRITON_CACHE)


def end_with_parent() -> None:
    """Has the kernel kill this process when its parent dies. No signal reaches its own session."""
    if sys.platform == "linux":
        libc.call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _refuse_uploads(hooks: ImportHooks, scratch: Path) -> None:
    """Refuses the HTTP requests that change something, also while the network is open.

    The kernel cannot tell a download from an upload.
    """

    def checking(describe: Callable[..., tuple[str, str]]) -> Wrapper:
        def checked(send: Any, *args: Any, **kwargs: Any) -> Any:
            method, url = describe(*args, **kwargs)
            is_upload = method == "POST" and any(part in url for part in _CHANGING_POSTS)
            if (is_upload or method in _CHANGING_METHODS) and not url.endswith(_CREDENTIALS):
                refusal = Refusal("change", url.partition("?")[0])  # a query may be signed
                refusals.record(refusal, scratch)
                raise PermissionError(f"badbatch does not let this run {refusal}")
            return send(*args, **kwargs)

        return around(checked)

    of_httpx = checking(lambda _, request, **__: (request.method, str(request.url)))
    hooks.wrap("httpx:Client.send", of_httpx)
    hooks.wrap("httpx:AsyncClient.send", of_httpx)
    hooks.wrap(
        "http.client:HTTPConnection.putrequest",
        checking(lambda to, method, url, *_, **__: (method, f"{to.host}:{to.port}{url}")),
    )
    hooks.wrap(
        "aiohttp:ClientRequest.send", checking(lambda own, *_, **__: (own.method, str(own.url)))
    )


def _carry_permits(hooks: ImportHooks) -> None:
    """Gives work that is handed to a shared thread the permit of whoever hands it over.

    fsspec has one thread for all its traffic: a data set's reads, and a checkpoint's upload.
    """

    def carried(function: Callable[..., Any]) -> Callable[..., Any]:
        is_permitted = permit.is_marked()

        def with_permit(*args: Any, **kwargs: Any) -> Any:
            permit.mark(is_permitted)
            return function(*args, **kwargs)

        return with_permit

    def submitting(submit: Any) -> Any:
        return lambda pool, function, /, *a, **k: submit(pool, carried(function), *a, **k)

    def scheduling(schedule: Any) -> Any:
        def scheduled(coro: Any, loop: Any) -> Any:
            loop.call_soon_threadsafe(permit.mark, permit.is_marked())
            return schedule(coro, loop)

        return scheduled

    hooks.wrap("concurrent.futures.thread:ThreadPoolExecutor.submit", submitting)
    hooks.wrap("asyncio:run_coroutine_threadsafe", scheduling)
