"""The process that runs the pytest file has no fork for the engine's end to kill as it starts."""

import subprocess
import sys

SCRIPT = """
import pathlib, time, psutil
from badbatch.engine.tester import Tester

tester = Tester()
for _ in range(2):
    tester.start(pathlib.Path.cwd(), "")
    assert tester.results(lambda: None).statuses == {"test_one": "PASSED"}
    time.sleep(0.5)  # in which a spare fork would appear
    assert len(psutil.Process().children(recursive=True)) == 1
"""


def test_it_forks_only_for_a_run(tmp_path):
    (tmp_path / "test_one.py").write_text("def test_one(): pass")
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
