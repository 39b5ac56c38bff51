import subprocess
import sys

import pytest

from badbatch.processes import seccomp
from badbatch_worker.sandbox import landlock
from badbatch_worker.sandbox.policy import Policy, environment


@pytest.fixture(scope="session")
def need():
    """Skips by what the kernel offers. Going by the self-test would skip a broken sandbox."""

    def need(abi=1):
        if sys.platform != "linux" or not seccomp.available():
            pytest.skip("needs seccomp")
        if landlock.abi() < abi:
            pytest.skip(f"needs Landlock ABI {abi}")

    return need


@pytest.fixture
def canary(tmp_path):
    (tmp_path / "canary").write_text("secret")
    return tmp_path / "canary"


@pytest.fixture
def confined(need, tmp_path):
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
