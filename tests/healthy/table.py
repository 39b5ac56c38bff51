"""Runs the healthy programs in each way, once for all the tests that ask."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import BADBATCH

WAYS = ("guard", "capture", "run", "replay")
FILE = Path(__file__).with_name("programs.py")


@functools.cache
def results(way, device, *names):
    with tempfile.TemporaryDirectory() as folder:
        launcher = [*BADBATCH, "run"] if way == "run" else [sys.executable]
        command = [*launcher, FILE, way, device, *names]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=600)
        assert done.returncode == 0 and "badbatch:" not in done.stderr, done.stderr
        assert not list(Path(folder).iterdir())
    return json.loads(done.stdout.splitlines()[-1])


def assert_runs_as_alone(name, way, device):
    alone, hooked = results("alone", device)[name], results(way, device)[name]
    if (name, way) == ("inductor", "replay"):
        # A replay runs compiled code eagerly first, and on some CPUs Inductor rounds differently.
        alone = results("eager", device, name)[name]
    assert "sha1" in alone and isinstance(alone, dict), alone
    assert hooked == alone, hooked
