"""`badbatch serve`, `worker` and `move-data`: run the service. They need the `server` extra."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from badbatch.cli.parser import Commands, add_command
from badbatch.contract.errors import BadInput, require_posix
from badbatch.contract.options import Options

if TYPE_CHECKING:
    from badbatch_api.store.tokens import TokenStore
    from badbatch_worker.sandbox.selftest import Layers

_SERVE_EXAMPLES = """\
examples:
  badbatch serve
  badbatch serve --host 0.0.0.0 --data /srv/badbatch --workers 2
"""
_WORKER_EXAMPLES = """\
examples:
  export BADBATCH_WORKER_TOKEN=... BADBATCH_BROKER_URL=redis://queue:6379/0
  badbatch worker --server http://api:8000 --device cuda:0
"""
_MOVE_EXAMPLES = """\
examples:
  export BADBATCH_STORAGE_URL=s3://BUCKET/badbatch BADBATCH_DATABASE_URL=postgresql://...
  badbatch move-data --data /srv/badbatch
"""


def add_commands(commands: Commands) -> None:
    serve = add_command(
        commands,
        "serve",
        help="run the HTTP service with its workers",
        description="Run the HTTP service with its workers. Without BADBATCH_TOKEN it makes a "
        "token and prints it. With BADBATCH_BROKER_URL, BADBATCH_DATABASE_URL and "
        "BADBATCH_STORAGE_URL it uses Redis, PostgreSQL and a bucket, and may have replicas.",
        examples=_SERVE_EXAMPLES,
    )
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add_data_flag(serve)
    serve.add_argument(
        "--workers", type=_count, default=1, metavar="N", help="jobs to run at once (default: 1)"
    )
    serve.set_defaults(handler=_serve)

    worker = add_command(
        commands,
        "worker",
        help="run jobs for a service, from any host",
        description="Run jobs for a service, one at a time. It needs that service's "
        "BADBATCH_WORKER_TOKEN and BADBATCH_BROKER_URL.",
        examples=_WORKER_EXAMPLES,
    )
    worker.add_argument("--server", required=True, metavar="URL", help="the service's address")
    worker.set_defaults(handler=_work)

    move = add_command(
        commands,
        "move-data",
        help="move a service's data folder to a bucket",
        description="Copy a stopped service's files to BADBATCH_STORAGE_URL, and its SQLite "
        "database to BADBATCH_DATABASE_URL if that is set and has no job. It deletes nothing.",
        examples=_MOVE_EXAMPLES,
    )
    add_data_flag(move)
    move.set_defaults(handler=_move_data)

    for command in (serve, worker):
        command.add_argument(
            "--device", default="auto", help="auto (a free GPU, else the CPU), cpu or cuda[:N]"
        )


def add_data_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--data",
        type=Path,
        default=Path("badbatch-data"),
        metavar="DIR",
        help="where the service keeps its jobs (default: %(default)s)",
    )


def open_tokens(data: Path, create: bool = False) -> "TokenStore":
    with _server_extra():
        from badbatch_api.settings import DatabaseSettings
        from badbatch_api.store.database import open_database
        from badbatch_api.store.tokens import TokenStore
    url = DatabaseSettings().database_url
    if not (url or create or data.exists()):
        remedy = "Give the --data that `badbatch serve` has."
        raise BadInput("bad_data_folder", f"There is no folder {data}.", remedy)
    return TokenStore(open_database(data, url))


def try_sandbox(device: str, timeout: float) -> "Layers":
    """Runs the self-test that a worker on `device` starts with."""
    with _server_extra():
        import badbatch_worker.sandbox.confine  # noqa: F401 - its packages are needed in the child
        from badbatch_worker.sandbox.selftest import selftest
    return selftest(device, timeout)


def _serve(arguments: argparse.Namespace) -> int:
    device = Options(device=arguments.device).device
    with _server_extra():
        from badbatch_api.logs import log_to_stderr
        from badbatch_api.serve import serve
        from badbatch_worker.devices import candidate_gpus
        from badbatch_worker.sandbox.limits import JobLimits
        from badbatch_worker.sandbox.selftest import selftest
    log_to_stderr()
    if arguments.workers:  # refuse now what would end each worker as it starts
        JobLimits()
        if device != "auto":
            candidate_gpus(device)
    serve(
        arguments.host,
        arguments.port,
        arguments.data,
        arguments.workers,
        device,
        can_confine=lambda: selftest("cpu").confined,
    )
    return 0


def _work(arguments: argparse.Namespace) -> int:
    device = Options(device=arguments.device).device
    with _server_extra():
        from badbatch_api.logs import log_to_stderr
        from badbatch_worker.worker import work
    log_to_stderr()
    work(arguments.server, device)
    return 0


def _move_data(arguments: argparse.Namespace) -> int:
    with _server_extra():
        from badbatch_api.move_data import move_data
    print(move_data(arguments.data))
    return 0


@contextlib.contextmanager
def _server_extra() -> Iterator[None]:
    """Turns a failed import into an error that says how to install the `server` extra."""
    require_posix("The service")
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            "missing_package",
            f"The service needs the package {error.name}, which is not installed.",
            'Install the `server` extra: run `pip install ".[server]"` in a clone of badbatch.',
        ) from error


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)
