import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from badbatch.processes import seccomp
from badbatch.processes.file_gate import landlock_abi
from badbatch_worker.sandbox.policy import Policy, environment


@pytest.fixture(scope="session")
def need():
    """Skips by what the kernel offers. Going by the self-test would skip a broken sandbox."""

    def need(abi=1):
        if sys.platform != "linux" or not seccomp.available():
            pytest.skip("needs seccomp")
        if landlock_abi() < abi:
            pytest.skip(f"needs Landlock ABI {abi}")

    return need


@pytest.fixture
def canary(tmp_path):
    (tmp_path / "canary").write_text("secret")
    return tmp_path / "canary"


@pytest.fixture
def old_kernel(need, tmp_path, monkeypatch):
    """Call it as `old_kernel.pretend`. It applies to each Python that the test then starts."""

    def pretend(version, **terms):
        need(version)
        (site := tmp_path / "site").mkdir()
        shutil.copy(Path(__file__).with_name("old_kernel.py"), site)
        call = f"import old_kernel; old_kernel.pretend({version}, **{terms})"
        (site / "sitecustomize.py").write_text(call)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    return pretend


@pytest.fixture(params=[1, 2, 3, 4, 5, 6, None], ids=lambda each: f"abi{each or ''}")
def abi(request, need, old_kernel):
    """Each version of Landlock that the sandbox tells apart, and then the kernel's own."""
    old_kernel(request.param) if request.param else need()
    return request.param or landlock_abi()


@pytest.fixture
def confined(abi, confined_here):
    return confined_here


@pytest.fixture
def confined_here(need, tmp_path):
    """Runs a script in a confined interpreter without torch, and returns what it prints."""
    need()
    home = tmp_path / "job"
    home.mkdir()

    def run(script, gpu=False, readable=(), launcher=()):
        command = Policy(str(home), gpu, 1 << 20, readable).wrap([sys.executable, "-c", script])
        done = subprocess.run(
            [*launcher, *command], cwd=home, env=environment(home), capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    return run
