"""A driver in /usr/local/nvidia that only ld.so.cache names, as GKE and some images have it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

# Only the command that follows sees these mounts.
MOVES_THE_DRIVER = """
set -e
mount -t overlay -o "lowerdir=$PWD/local:/usr/local" overlay /usr/local
mount -t tmpfs tmpfs "$0"
ldconfig -X -C cache /usr/local/nvidia/lib64
mount --bind cache /etc/ld.so.cache
exec "$@"
"""
SELFTEST = """
import torch
from badbatch_worker.sandbox.selftest import selftest
assert "/usr/local/nvidia/lib64/libcuda.so.1" in open("/proc/self/maps").read()
layers = selftest("cuda:0")
assert layers.confined and "cuda" in layers.holding, layers
"""


def test_a_sandboxed_job_finds_the_driver(tmp_path):
    if subprocess.run(["sh", "-c", "unshare --mount true"]).returncode:
        pytest.skip("needs root with CAP_SYS_ADMIN")
    driver = Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib/driver")
    shutil.copytree(driver, tmp_path / "local/nvidia/lib64")
    launcher = ["unshare", "--mount", "sh", "-c", MOVES_THE_DRIVER, driver]
    done = subprocess.run(
        [*launcher, sys.executable, "-c", SELFTEST],
        cwd=tmp_path,
        env=os.environ | {"LD_LIBRARY_PATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
