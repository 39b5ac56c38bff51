"""A scan that is divided among ranks, stopped and resumed, or killed by a sample."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from badbatch.live.scanning.ledger import Ledger, LoaderLoop, State
from badbatch.live.scanning.progress import Progress
from badbatch.live.scanning.saved_progress import ProgressFile
from jobs import BADBATCH, badbatch

TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node", "2"]
SCRIPT = """\
import os, signal, time, torch
from torch.utils.data import DataLoader, Dataset

class Records(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        {loading}
        return torch.ones(4) * index, 3 if index in (13, 70) else index % 3

model = torch.nn.Linear(4, 3)
for x, labels in DataLoader(Records(), 4, num_workers={workers}):
    print(*x[:, 0].int().tolist(), flush=True)
    loss = torch.nn.functional.cross_entropy(model(x), labels)
    {stepping}
    loss.backward()
"""
CRASH = "os.kill(os.getpid(), signal.SIGSEGV)"


def script(folder, loading="", stepping="", workers=0):
    text = SCRIPT.format(loading=loading, stepping=stepping, workers=workers)
    (folder / "train.py").write_text(text)


def result_in(folder):
    result = json.loads((folder / "badbatch-out/scan.json").read_text())
    return [each["index"] for each in result["samples"]], result["checked"], result["complete"]


def loaded(log):
    return {int(word) for word in log.read_text().split() if word.isdecimal()}


@pytest.mark.parametrize("is_outside", [True, False])
def test_each_rank_takes_its_share(tmp_path, is_outside):
    script(tmp_path)
    words = (
        [*BADBATCH, "scan", *TORCHRUN]
        if is_outside
        else [*TORCHRUN, "--no-python", *BADBATCH, "scan"]
    )
    done = subprocess.run([*words, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.count("Scanned") == 1, done.stderr
    assert result_in(tmp_path) == ([13, 70], 96, True)
    shares = [loaded(tmp_path / "badbatch-out" / name) for name in ("scan.log", "rank1/scan.log")]
    assert shares == [{*range(0, 96, 2)}, {*range(1, 96, 2)}]
    assert not [*tmp_path.glob("badbatch-out/.scan-progress*")]


def test_it_goes_on_where_it_was_stopped(tmp_path):
    stops = "if 48 in x and os.path.exists('stop'): os.kill(int(open('stop').read()), 15)"
    script(tmp_path, stepping=f"time.sleep(0.05)\n    {stops}; time.sleep(60)")
    with subprocess.Popen([*BADBATCH, "scan", "--unprotected", "train.py"], cwd=tmp_path) as first:
        (tmp_path / "stop").write_text(str(first.pid))
    found, checked, is_complete = result_in(tmp_path)
    assert (found, is_complete) == ([13], False) and 16 <= checked <= 48
    (tmp_path / "stop").unlink()
    assert badbatch("scan", "--resume", "train.py", cwd=tmp_path).returncode == 1
    assert result_in(tmp_path) == ([13, 70], 96, True)
    first_batch = (tmp_path / "badbatch-out/scan.log").read_text().splitlines()[2]
    assert first_batch.split()[0] == str(checked)


@pytest.mark.parametrize(
    "where",
    [
        {"stepping": f"if 41 in x: {CRASH}"},
        {"loading": f"if index == 41: {CRASH}"},
        {"loading": f"if index == 41: {CRASH}", "workers": 2},
    ],
)
def test_a_sample_that_kills_the_process_is_named_and_the_scan_goes_on(tmp_path, where):
    script(tmp_path, **where)
    assert badbatch("scan", "train.py", cwd=tmp_path).returncode == 1
    assert result_in(tmp_path) == ([13, 41, 70], 96, True)


def test_saved_progress_is_of_one_scan_and_runs_no_code(tmp_path):
    (file := ProgressFile(tmp_path, "train.py", 0)).save(ledger := Ledger(is_quick=True))
    assert file.load().ledger == ledger and ProgressFile(tmp_path, "other.py", 0).load() is None
    file.path.write_bytes(file.path.read_bytes()[:32] + pickle.dumps((print, True, False)))
    assert file.load() is None


def test_progress_has_the_rate_and_the_time_left():
    loop = LoaderLoop(("Records", 1000, 0), False, 4, is_counted=True, is_used=True)
    ledger, progress = Ledger(loops={(None, True, loop.dataset): loop}), Progress(lambda: seconds)
    for seconds, passed in [(0, 300), (50, 304), (60, 504)]:  # noqa: B007
        loop.states = bytearray([State.PASSED] * passed + [State.PENDING] * (1000 - passed))
        shown = progress.of([ledger])
    assert shown == ("504 of 1,000, 0 bad, 20 a second, 0:00:25 left", 0.504)
