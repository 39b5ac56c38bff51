"""The package as users get it: installed outside the checkout, from a wheel or a git URL.

Nothing is downloaded. Each new environment borrows the libraries of the one that runs the tests.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from service import harness

CHECKOUT = Path(__file__).parents[2]
LIBRARIES = Path(sysconfig.get_path("purelib"))
SERVER_LIBRARIES = {"alembic", "celery", "fastapi", "kombu", "sqlalchemy", "uvicorn"}
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
CAUSE = "inputs[2] is 7"


def run(*words, cwd, status=0):
    env = harness.environment(BADBATCH_TOKEN=harness.TOKEN, PYTHONPATH="")
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done


@dataclass(frozen=True)
class Installation:
    root: Path

    @property
    def packages(self):
        return next(self.root.glob("lib/python*/site-packages"))

    @property
    def command(self):
        return self.root / "bin/badbatch"

    def borrow(self, libraries):
        # The .pth files in that folder are not read, so its editable install stays out of sight.
        (self.packages / "borrowed.pth").write_text(f"{libraries}\n")


def install(requirement, root):
    venv.create(root, symlinks=True)
    installation = Installation(root)
    installation.borrow(LIBRARIES)
    pip = (root / "bin/python", "-m", "pip")
    run(*pip, "install", *OFFLINE, "--ignore-installed", requirement, cwd=root)
    return installation


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed, so that what git ignores is missing."""
    folder, git = tmp_path_factory.mktemp("repository"), harness.need("git")
    for name in ("reproducers", "api", "worker"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(git, "init", cwd=folder)
    run(git, "add", ".", cwd=folder)
    run(git, *author, "commit", "--no-gpg-sign", "-m", "Sources", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, wheel, tmp_path_factory):
    requirement = wheel if request.param == "wheel" else f"git+{repository.as_uri()}"
    return install(requirement, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def bundle(tmp_path):
    stored = {"model": torch.nn.Embedding(5, 2), "inputs": torch.tensor([0, 1, 7, 2])}
    torch.save(stored, tmp_path / "bundle.pt")
    return tmp_path / "bundle.pt"


def test_it_imports_from_its_own_typed_copy(installed, tmp_path):
    for name in ("badbatch", "badbatch_api", "badbatch_worker"):
        script = f"import {name}; print({name}.__path__[0])"
        home = Path(run(installed.root / "bin/python", "-c", script, cwd=tmp_path).stdout.strip())
        assert home.samefile(installed.packages / name) and (home / "py.typed").is_file()


def test_it_shrinks(installed, bundle):
    assert CAUSE in run(installed.command, "shrink", bundle, cwd=bundle.parent).stdout


def test_it_serves_the_page_and_runs_a_job(installed, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "BADBATCH", str(installed.command))
    with harness.Server(tmp_path, PYTHONPATH="") as server:
        page = server.client().get("/").raise_for_status()
        assert page.headers["Content-Type"].startswith("text/html")
        # A job needs the tables, which only the migrations make.
        done = run(installed.command, "shrink", bundle, "--server", server.url, cwd=tmp_path)
    assert CAUSE in done.stdout


def test_the_wheel_holds_every_file_of_the_sources(installed):
    sources = [
        path for root in ("reproducers", "api", "worker") for path in _files(CHECKOUT / root)
    ]
    assert sources and set(sources) <= set(_files(installed.packages))


def test_without_the_server_extra_serve_says_what_to_install(wheel, tmp_path):
    installation = install(wheel, tmp_path / "env")
    (core := tmp_path / "core").mkdir()
    for library in LIBRARIES.iterdir():
        if library.name not in SERVER_LIBRARIES:
            (core / library.name).symlink_to(library)
    installation.borrow(core)
    done = run(installation.command, "serve", "--port", "0", cwd=tmp_path, status=2)
    assert 'pip install ".[server]"' in done.stderr and len(done.stderr.splitlines()) == 2


def _files(root):
    files = (path.relative_to(root) for path in root.glob("badbatch*/**/*") if path.is_file())
    return [path for path in files if path.suffix != ".pyc" and not path.name.startswith(".")]
