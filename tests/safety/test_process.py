"""Under `badbatch run`, a script's process is what it would be under `python`."""

import signal
import subprocess

import pytest

from jobs import BADBATCH, badbatch
from safety.project import put, write_script

COUNTS = """
import os, signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
print(os.getpid(), flush=True)
sys.stdin.read()
"""


def test_each_signal_arrives_once_and_the_script_dies_with_the_command(tmp_path):
    put(tmp_path / "train.py", COUNTS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*BADBATCH, "run", "train.py"], cwd=tmp_path, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
            process.send_signal(number)
            assert int(process.stdout.readline()) == number
        process.kill()
        assert process.stdout.read() == b""


ENDS = """
import atexit, threading, time
open("starts.txt", "a").write("start\\n")
history = open("history.txt", "w")
history.write("never flushed")
atexit.register(lambda: open("atexit.txt", "a").write("ran\\n"))
threading.Thread(target=lambda: (time.sleep(1), open("thread.txt", "a").write("ran\\n"))).start()
os.mkdir("elsewhere")
sys.stdout = open("stdout.txt", "w")
print("redirected")
for x, y in DataLoader(data(bad=21), 4):
    step(x, y)
"""


def test_a_script_that_fails_starts_once_and_ends_whole(tmp_path):
    write_script(tmp_path, ENDS)
    done = badbatch("run", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "dataset[21]" in done.stdout
    assert {each.stem: each.read_text() for each in tmp_path.glob("*.txt")} == {
        "starts": "start\n",
        "history": "never flushed",
        "atexit": "ran\n",
        "thread": "ran\n",
        "stdout": "redirected\n",
    }


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise KeyboardInterrupt", -signal.SIGINT), ("sys.exit('no data')", 1), ("sys.exit()", 0)],
)
def test_the_status_is_pythons_even_if_a_diagnosis_follows(ending, status, tmp_path):
    write_script(tmp_path, f"step(torch.full((2, 4), torch.nan), torch.arange(2))\n{ending}")
    done = badbatch("run", "--no-shrink", "train.py", cwd=tmp_path)
    assert done.returncode == status and "badbatch shrink" in done.stdout
