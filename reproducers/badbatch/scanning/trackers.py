"""Keeps a scan from showing up as a run in an experiment tracker, and from uploading anything."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from badbatch.hooks.when_imported import ImportHooks

_READING = ("GET", "HEAD", "OPTIONS")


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


def switch_off(hooks: ImportHooks, scratch: Path, may_send: Callable[[], bool]) -> None:
    """Overrules what the script itself tells a tracker, and refuses HTTP requests that write."""

    def refusing(method_of: Callable[[Any], str]) -> Callable[[Any], Any]:
        def wrapper(send: Any) -> Any:
            def checked(client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
                if method_of(request) not in _READING and not may_send():
                    raise PermissionError(f"a scan sends no {method_of(request)} request")
                return send(client, request, *args, **kwargs)

            return checked

        return wrapper

    uri = environment(scratch)["MLFLOW_TRACKING_URI"]
    hooks.wrap("wandb:init", lambda init: lambda *a, **k: init(*a, **k | {"mode": "disabled"}))
    hooks.wrap(
        "mlflow:set_tracking_uri", lambda own: functools.wraps(own)(lambda *_, **__: own(uri))
    )
    hooks.wrap("http.client:HTTPConnection.putrequest", refusing(str))
    hooks.wrap("httpx:Client.send", refusing(lambda request: request.method))
