"""A program that was written against release 0.1.0 still runs."""

import subprocess
import sys
from pathlib import Path

from service.harness import environment


def test_every_public_name_flag_and_route_works(tmp_path):
    program = Path(__file__).with_name("use_public_interface.py")
    done = subprocess.run(
        [sys.executable, program],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
