"""A real PostgreSQL server, for as long as the tests need one."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest

from service.harness import eventually, free_port


@dataclass(frozen=True)
class Postgres:
    url: str

    def run(self, statement):
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(statement)

    def answers(self):
        with contextlib.suppress(psycopg.OperationalError):
            self.run("SELECT 1")
            return True

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        self.run(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return (
        shutil.which(name) or (debian and debian[-1]) or pytest.skip(f"needs PostgreSQL's {name}")
    )


@contextlib.contextmanager
def running_postgres():
    initdb, postgres, port = program("initdb"), program("postgres"), free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        how = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        setup = ["-U", "badbatch", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([initdb, "-D", "data", *setup], check=True, **how)
        flags = ["-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with subprocess.Popen([postgres, "-D", "data", *flags], **how) as process:
            try:
                server = Postgres(f"postgresql://badbatch@127.0.0.1:{port}")
                eventually(lambda: process.poll() is not None or server.answers())
                yield server
            finally:
                process.send_signal(signal.SIGINT)
