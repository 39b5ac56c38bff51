"""Runs `badbatch serve`: starts and stops the API and its local workers together."""

import asyncio
import contextlib
import faulthandler
import ipaddress
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import uvicorn

from badbatch.contract.errors import BadInput
from badbatch_api import broker
from badbatch_api.http.app import create_app
from badbatch_api.limits import Limits
from badbatch_api.service import Service
from badbatch_api.settings import (
    ALLOW_UNSANDBOXED,
    TOKEN,
    WORKER_TOKEN,
    ServeSettings,
    ServiceConfig,
)
from badbatch_api.store.pairing import locked_folder
from badbatch_api.worker_pool import WorkerPool

TICKS_PER_WORKER_CHECK = 20  # uvicorn ticks ten times a second
DRAIN_SECONDS = 5  # for transfers that are under way at a shutdown


def serve(
    host: str, port: int, data: Path, workers: int, device: str, can_confine: Callable[[], bool]
) -> None:
    """Runs until SIGINT or SIGTERM. `can_confine` tests the sandbox on this host.

    If a set-up error has ended all of its workers, it stops and raises that error.
    """
    with _listen(host, port) as listener, contextlib.ExitStack() as held:
        settings = ServeSettings()
        config = _configure(settings, data.resolve(), listener)
        if workers and config.needs_sandbox and not can_confine():
            raise BadInput(
                "no_sandbox",
                f"This host cannot sandbox an upload, so the service will not listen on {host}.",
                f"Leave out --host, or set {ALLOW_UNSANDBOXED}=1 if you trust every user.",
            )
        if config.uses_data_folder:
            held.enter_context(locked_folder(config.data))
        service = Service.open(config)
        if not (workers or settings.worker_token):
            _require_stored_worker_token(service)
        url = _local_url(listener)
        with contextlib.ExitStack() as running:
            worker_pool = WorkerPool(workers, url, device, config)
            running.callback(worker_pool.stop)
            server = _Server(service, worker_pool)
            running.enter_context(service.sweeping())
            faulthandler.enable()  # or a crash of Python itself would leave nothing in the log
            # uvicorn ends by raising the signal again. With these handlers, that is a clean exit.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            _print_address(listener, config, token_is_new=not settings.token)
            server.run([listener])
        if worker_pool.error:
            raise worker_pool.error


class _Server(uvicorn.Server):
    def __init__(self, service: Service, worker_pool: WorkerPool) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)
        self._service, self._worker_pool = service, worker_pool

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_WORKER_CHECK == 0:
            self._worker_pool.replace_dead()
        return self._worker_pool.error is not None or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The workers stop first, since they need the API to put their jobs back in the queue.
        await asyncio.to_thread(self._worker_pool.stop)
        self._service.waiters.wake_all()
        await super().shutdown(sockets)


def _require_stored_worker_token(service: Service) -> None:
    if not any(owner.role == "worker" for owner in service.tokens.owners()):
        raise BadInput(
            "bad_setting",
            f"With --workers 0 and no {WORKER_TOKEN}, no worker could ever take a job.",
            "Set it here and for each worker, or run `badbatch token create NAME --worker`.",
        )


def _configure(settings: ServeSettings, data: Path, listener: socket.socket) -> ServiceConfig:
    return ServiceConfig(
        data=data,
        token=settings.token or secrets.token_hex(24),
        worker_token=settings.worker_token or secrets.token_hex(24),
        broker_url=settings.broker_url or broker.embedded_url(data),
        database_url=settings.database_url,
        storage_url=settings.storage_url,
        limits=Limits(),
        needs_sandbox=_exposed(listener) and not settings.allow_unsandboxed,
    )


def _exposed(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise BadInput(
            "cannot_listen",
            f"Cannot listen on {host} port {port}: {str(error).partition(' (while')[0]}.",
            "Choose another --port (0 takes any free one), or a --host that this machine has.",
        ) from error
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _print_address(listener: socket.socket, config: ServiceConfig, token_is_new: bool) -> None:
    url = _local_url(listener)
    lines = [f"badbatch is serving at {url}, with its data in {config.storage_url or config.data}"]
    # A configured token outlives this process, so it is kept out of log files.
    # The link has it in the fragment, which a browser never sends.
    if token_is_new or sys.stdout.isatty():
        lines.append(f"Open its page, signed in:   {url}/#token={quote(config.token, safe='')}")
    else:
        lines.append(f"Its page is at that address. Sign in with the value of {TOKEN}.")
    if token_is_new:
        lines.append(f"Its token, until it stops:  export {TOKEN}={config.token}")
    if _exposed(listener):
        lines.append("Other hosts can reach it, and whoever has a token can run code on a worker.")
    print("\n".join(lines), flush=True)
